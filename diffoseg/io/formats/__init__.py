"""The formats of images and masks. Each file here lists its own in `FORMATS`.

All are imported to learn their suffixes, so each imports a slow library only where it uses it.
"""
