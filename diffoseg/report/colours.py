"""The colours of every picture."""

# Okabe and Ito's colours, which stay distinct under the common kinds of colour blindness.
PALETTE = ("#56B4E9", "#E69F00", "#009E73", "#CC79A7", "#F0E442", "#D55E00", "#0072B2")
PAPER, INK = "#14171c", "#f2f4f7"
