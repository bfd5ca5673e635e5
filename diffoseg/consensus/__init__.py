"""The Stage I target: weights over raters, their soft mixture, and a hard mask drawn from it."""
