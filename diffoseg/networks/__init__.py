"""The `fast` and `paper` networks, behind the interface in `base`."""
