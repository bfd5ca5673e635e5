"""Named raters: trained ones, adapted ones, and blends."""
