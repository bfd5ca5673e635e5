"""From a case's files to a `Case`, whichever layout holds them."""
