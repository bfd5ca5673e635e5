"""Loose files and DICOM exports in folders, which are tried last: they may be anything."""

from diffoseg.data.dataset import Dataset
from diffoseg.data.layouts.folders.cases import cases_with_masks, images_in, one_image
from diffoseg.data.layouts.search import Search
from diffoseg.io import file_kind

ORDER = 90


def find(search: Search) -> Dataset | None:
    if search.need_masks:
        return cases_with_masks(search)
    if search.path.is_file():
        return one_image(search.path) if file_kind(search.path) else None
    return images_in(search)
