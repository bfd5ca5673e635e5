"""DICOM images, whose reading is `io.dicom`'s."""

from pathlib import Path

from diffoseg.io.raster import Format, Raster


def _read(path: Path, series: str | None = None, fill_gaps: bool = False) -> Raster:
    from diffoseg.io.dicom import read_dicom

    return read_dicom(path, series, fill_gaps)


FORMATS = [Format("DICOM", (".dcm", ".dicom", ".ima"), _read)]
