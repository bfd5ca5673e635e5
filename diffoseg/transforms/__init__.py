"""MONAI dictionary transforms: from a case's files to a network's input, and from masks back."""

from diffoseg.transforms.augmentation import RandAugmentd, RandConsensusd
from diffoseg.transforms.preprocessing import (
    AddPositiond,
    AddPriord,
    CheckImaged,
    LoadCased,
    NormaliseIntensityd,
)
from diffoseg.transforms.resampling import Resampled, RestoreGridd

__all__ = [
    "AddPositiond",
    "AddPriord",
    "CheckImaged",
    "LoadCased",
    "NormaliseIntensityd",
    "RandAugmentd",
    "RandConsensusd",
    "Resampled",
    "RestoreGridd",
]
