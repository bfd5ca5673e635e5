"""Who drew what, and whose each case is. It is settled here once, for every layout and command."""
