"""An inter-observer study: how raters agree with each other, and with a candidate."""
