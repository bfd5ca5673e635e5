"""LIDC-IDRI as PNG crops: PATIENT/nodule-N/{images,mask-0,...}/slice-N.png."""

import re
from functools import partial
from pathlib import Path

from diffoseg.data.case import CaseFiles, Sources
from diffoseg.data.dataset import Dataset
from diffoseg.data.layouts import lidc_dicom, papers
from diffoseg.data.layouts.discovery import Search, unused_masks
from diffoseg.data.listing import full_path
from diffoseg.data.reading.images import file_source
from diffoseg.utils.names import case_id, natural

ORDER = 20

_MASK_FOLDER = re.compile(r"mask-\d+", re.IGNORECASE)
_NODULE_FOLDER = re.compile(r"nodule-\d+", re.IGNORECASE)
_READERS = 4


def find(search: Search) -> Dataset | None:
    root, listing, top = search.path, search.listing, full_path(search.path).parts
    nodules: dict[tuple[str, ...], dict[str, str]] = {}
    for parts in listing:
        if parts and (parts[-1].lower() == "images" or _MASK_FOLDER.fullmatch(parts[-1])):
            nodules.setdefault(parts[:-1], {})[parts[-1].lower()] = parts[-1]
    nodules = {
        parts: folders
        for parts, folders in nodules.items()
        if _NODULE_FOLDER.fullmatch((*top, *parts)[-1]) or {"images", "mask-0"} <= set(folders)
    }
    named = {name for folders in nodules.values() for name in folders} - {"images"}
    raters = tuple(sorted(named | {f"mask-{index}" for index in range(_READERS)}, key=natural))
    cases = []
    for parts, folders in nodules.items():
        patient, nodule = (*top, *parts)[-2:]
        base = root.joinpath(*parts)
        spelled = {name: folders.get(name, name) for name in ("images", *raters)}
        pictures = {}
        for name, on_disk in spelled.items():
            listed = listing.get((*parts, on_disk), ())
            pictures[name] = {f[:-4].lower(): f for f in listed if f[-4:].lower() == ".png"}
        # Masks count too, so that a lost image is reported and not passed over.
        for stem in sorted(set().union(*pictures.values()), key=natural):
            files = tuple(pictures[name].get(stem, f"{stem}.png") for name in spelled)
            name, sources = case_id(patient, nodule, stem), partial(_sources, base, spelled, files)
            cases.append(CaseFiles(name, patient=patient, sources=sources))
    if not cases:
        return None
    folder = root.joinpath(*next(iter(nodules))[:-2])
    dataset = Dataset(
        "LIDC PNG slices", folder, cases, raters, lidc=True, ranked=True, labels=(0, 1)
    )
    dataset.unused = partial(unused_masks, search, (), (".png",))
    if lidc_dicom.xml_files(search) or search.files(papers.PICKLES + papers.HDF5):
        dataset.notes.append(f"{root} holds other data too. Only {folder} is read.")
    return dataset


def slice_id(path: Path) -> str | None:
    """The id that a picture has in this layout, if it lies in it."""
    *_, patient, nodule, folder, _ = ("", "", "", *full_path(path).parts)
    if folder.lower() == "images" and _NODULE_FOLDER.fullmatch(nodule):
        return case_id(patient, nodule, path.stem.lower())
    return None


def _sources(base: Path, folders: dict[str, str], files: tuple[str, ...], _: bool) -> Sources:
    """Paths are made only now, as there are over 75,000."""
    pairs = zip(folders.items(), files, strict=True)
    sources = {name: file_source(base.joinpath(folder, file)) for (name, folder), file in pairs}
    return [sources.pop("images")], sources
