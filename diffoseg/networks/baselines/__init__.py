"""Other methods on the same encoder, written from their papers, for comparison.

With this small encoder and a short budget, their scores compare the ideas and are not the papers'.
All fit masks by cross-entropy, weighted by size as the default method's is.
"""
