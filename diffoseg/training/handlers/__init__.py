"""What happens around the iterations."""
