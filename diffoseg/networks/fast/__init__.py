"""The default method: one pass over the image, and a small denoiser for each sample."""
