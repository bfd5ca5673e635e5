# The default. Its values are the defaults in diffoseg/config.py, listed in docs/settings.md.
network:
  kind: fast
