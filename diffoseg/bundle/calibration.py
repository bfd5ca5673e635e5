"""How a model's volumes relate to those of real readers, as measured on held-out patients."""

from diffoseg.utils.settings import Settings


class Calibration(Settings):
    """`shift` and `width` are the weights of (1, spread, faintness), on the scale of log volume.

    The spread is the standard deviation of the log volumes of the model's outlines. The faintness
    runs from 0 for a solid lesion to 1 for pure ground glass.

    Attributes:
        shift: From the mean of the model's outlines to the median reader.
        width: Half of the range that holds 90% of readers.
        rescan: The noise between two scans of one lesion, as a share of a voxel's side.
    """

    shift: tuple[float, float, float]
    width: tuple[float, float, float]
    rescan: float
