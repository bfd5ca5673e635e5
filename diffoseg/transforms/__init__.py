"""MONAI dictionary transforms: from a case's files to a network's input, and from masks back."""

from diffoseg.transforms.augmentation import RandAugmentd
from diffoseg.transforms.consensus import RandConsensusd
from diffoseg.transforms.intensity import NormaliseIntensityd
from diffoseg.transforms.loading import CheckImaged, LoadCased
from diffoseg.transforms.position import AddPositiond
from diffoseg.transforms.resampling import Resampled, RestoreGridd

__all__ = [
    "AddPositiond",
    "CheckImaged",
    "LoadCased",
    "NormaliseIntensityd",
    "RandAugmentd",
    "RandConsensusd",
    "Resampled",
    "RestoreGridd",
]
