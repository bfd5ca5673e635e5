"""Files of named structures, whatever their format: RTSTRUCT, SEG, Slicer's or NIfTI."""

from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from diffoseg.io import file_kind, slicer
from diffoseg.io.geometry import Geometry
from diffoseg.io.model_made import colour
from diffoseg.io.regions import Contents, Structures, Style
from diffoseg.io.writing import write_mask
from diffoseg.utils.defaults import FORMATS
from diffoseg.utils.errors import DiffosegError, suggest
from diffoseg.utils.names import case_id

if TYPE_CHECKING:
    from diffoseg.io.dicom_headers import DicomIdentity


def identify_dicom(path: Path) -> "DicomIdentity":
    from diffoseg.io.dicom_headers import identify

    return identify(path)


def dicom_kind(path: Path) -> str:
    """Which of RTSTRUCT and SEG it is, if either."""
    return identify_dicom(path).outlines if file_kind(path) == "DICOM" else ""


def is_slicers(path: Path) -> bool:
    return path.name.lower().endswith(slicer.SUFFIX)


def contents_of(path: Path) -> Contents | None:
    """None for a file that names no structures."""
    if is_slicers(path):
        return slicer.contents(path)
    if not (kind := dicom_kind(path)):
        return None
    from diffoseg.io import rtstruct, seg

    return rtstruct.contents(path) if kind == "RTSTRUCT" else seg.contents(path)


def check_format(name: str) -> None:
    if name not in FORMATS:
        raise DiffosegError(f"{name!r} is not a format.", suggest(str(name), FORMATS))
    if name == "seg" and find_spec("highdicom") is None:
        # It asks for a JPEG-LS codec that needs a compiler on Python 3.14. Masks do not use it.
        raise DiffosegError(
            "writing DICOM SEG needs highdicom, which does not come with diffoseg on Python 3.14.",
            "Run `pip install --no-deps highdicom`, or choose --format rtstruct.",
        )


class StructureWriter:
    """For the image at `path`. Making one refuses a format that the image cannot have."""

    def __init__(self, format: str, geometry: Geometry, shape: Sequence[int], path: Path) -> None:
        self.format, self.geometry, self.shape = format, geometry, shape
        if format in ("seg", "rtstruct"):
            from diffoseg.io.dicom_writing import DicomSource

            self._source = DicomSource(geometry, shape, path)

    def write(
        self,
        stem: Path,
        structures: Structures,
        title: str,
        *,
        several: bool,
        styles: Mapping[str, Style] | None = None,
    ) -> None:
        """One file, or in NIfTI a folder of them where there are `several` structures.

        Args:
            title: What a DICOM file calls itself.
        """
        given = ((name, (styles or {}).get(name, Style())) for name in structures)
        styles = {n: s._replace(colour=s.colour or colour(k)) for k, (n, s) in enumerate(given)}
        if self.format == "nifti":
            for name, region in structures.items():
                target = file_for(stem, name, several=several)
                write_mask(target, region.whole(self.shape), self.geometry, model_made=True)
        elif self.format == "slicer":
            path = stem.with_name(stem.name + slicer.SUFFIX)
            slicer.write(path, structures, self.geometry, self.shape, styles)
        else:
            path = stem.with_name(f"{stem.name}.dcm")
            self._source.write(path, self.format, structures, title, styles)


def file_for(stem: Path, structure: str, *, several: bool) -> Path:
    return stem / case_id(structure) if several else stem
