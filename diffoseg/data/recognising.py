"""Telling which layout a path holds."""

from pathlib import Path

from diffoseg.data.layouts import folders, lidc_png
from diffoseg.data.layouts.found import Found
from diffoseg.data.listing import Listing, existing, list_tree
from diffoseg.data.options import DataOptions
from diffoseg.errors import DiffosegError


def recognise(path: Path, options: DataOptions) -> Found:
    listing = list_tree(path) if existing(path).is_dir() else {}
    found = find_named_layout(path, listing, options) or folders.find(path, listing, options)
    if found is None:
        raise DiffosegError("holds no multi-rater data.", "See docs/data.md.", path)
    return found


def find_named_layout(
    path: Path, listing: Listing, options: DataOptions, *, need_masks: bool = True
) -> Found | None:
    return lidc_png.find(path, listing)
