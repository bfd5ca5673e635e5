"""What is particular to a well-known data set. Its layout sets it, and a model keeps it."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class ScanProfile:
    """The lung CT scans that crops were cut from. Lengths are millimetres.

    Attributes:
        pixels: The smallest and largest. A scan outside that is brought to `usual_pixel`.
        thinnest_slice: Thinner slices are merged to about `usual_slice`.
        display_window: In Hounsfield units.
        crop_window: The Hounsfield units that a typical crop's black and white stand for.
    """

    pixels: tuple[float, float]
    usual_pixel: float
    thinnest_slice: float
    usual_slice: float
    display_window: tuple[float, float]
    crop_window: tuple[float, float]


@dataclass(frozen=True)
class DataProfile:
    """The default describes a user's own data, of which nothing is known.

    Attributes:
        centred_crops: Each image is a crop centred on one small lesion, and each slice is scaled
            from its own minimum to its own maximum as 0 to 255.
        source: A sentence for the model card.
        credits: What the data's terms ask for wherever weights trained on it go.
        public_ids: The form of patient ids that mean the same people in every copy.
    """

    name: str = ""
    centred_crops: bool = False
    modality: str | None = None
    scans: ScanProfile | None = None
    source: str | None = None
    credits: tuple[str, ...] = ()
    public_ids: re.Pattern[str] | None = None


LIDC = DataProfile(
    name="LIDC",
    centred_crops=True,
    modality="CT",
    scans=ScanProfile(
        (0.45, 1.0), 0.7, 0.59, 1.25, display_window=(-1350, 150), crop_window=(-1024, 600)
    ),
    source=(
        "LIDC-IDRI, outlined by the consortium's thoracic radiologists. It is licensed CC BY 3.0, "
        "under The Cancer Imaging Archive's data usage policy."
    ),
    credits=(
        "Armato et al., Medical Physics 38:915-931, 2011",
        "Armato et al., Data From LIDC-IDRI, 2015, doi:10.7937/K9/TCIA.2015.LO9QL9SX",
        "Clark et al., Journal of Digital Imaging 26:1045-1057, 2013",
    ),
    public_ids=re.compile(r"LIDC-IDRI-\d{4}"),
)


def profile_for(lidc: bool) -> DataProfile:
    """From the flag that settings and stored files hold."""
    return LIDC if lidc else DataProfile()
