"""Writing named structures in the format that the user has chosen."""

from importlib.util import find_spec
from pathlib import Path

from diffoseg.data.case import Case
from diffoseg.data.layouts.found import case_id
from diffoseg.data.structures import slicer
from diffoseg.data.structures.regions import Structures
from diffoseg.io.writing import write_mask
from diffoseg.utils.defaults import FORMATS
from diffoseg.utils.errors import DiffosegError, suggest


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
    """Writes on the grid of `like`. Making one refuses a format that the case cannot have."""

    def __init__(self, like: Case, format: str) -> None:
        self.format, self.geometry, self.shape = format, like.geometry, like.image.shape[1:]
        if format in ("seg", "rtstruct"):
            from diffoseg.data.structures.dicom_writing import DicomSource

            self._source = DicomSource(self.geometry, self.shape, like.path)

    def write(self, stem: Path, structures: Structures, title: str, *, several: bool) -> None:
        """One file, or in NIfTI a folder of them where there are `several` structures.

        Args:
            title: What a DICOM file calls itself.
        """
        if self.format == "nifti":
            for name, region in structures.items():
                target = file_for(stem, name, several=several)
                write_mask(target, region.whole(self.shape), self.geometry, model_made=True)
        elif self.format == "slicer":
            path = stem.with_name(stem.name + slicer.SUFFIX)
            slicer.write(path, structures, self.geometry, self.shape)
        else:
            write = self._source.write_seg if self.format == "seg" else self._source.write_rtstruct
            write(stem.with_name(f"{stem.name}.dcm"), structures, title)


def file_for(stem: Path, structure: str, *, several: bool) -> Path:
    return stem / case_id(structure) if several else stem
