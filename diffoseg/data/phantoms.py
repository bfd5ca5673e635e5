"""Synthetic lesions, outlined by synthetic raters whose styles are known."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy import ndimage

from diffoseg.data.case import Case
from diffoseg.data.splits import SPLITS_FILE, write_splits
from diffoseg.io.geometry import Geometry
from diffoseg.io.writing import write_mask, write_volume
from diffoseg.outputs import Output, ResultKind
from diffoseg.outputs.manifest import SYNTHETIC_DATA_SET
from diffoseg.utils.console import progress
from diffoseg.utils.errors import DiffosegError, suggest
from diffoseg.utils.files import StrPath

RATERS = ("tight", "generous", "forgetful", "halo")
# With `halo`, these make a panel whose styles are independent, so its masks are not nested.
OTHER_RATERS = ("plain", "vessel", "halo-vessel")

# Each outline as a multiple of the lesion's own.
_REACH = {"tight": 0.74, "generous": 1.3}
_REACH_JITTER = 0.02
_MISS_RATE = 1 / 3
_HALO_REACH = 1.25
_HALO_SHIFT = 0.85
_VESSEL_LENGTH, _VESSEL_RADIUS = 2.3, 0.42
_SMALLEST_SIDE = 4
_MAX_CLASSES = 6


def make_phantom(
    index: int,
    *,
    seed: int = 0,
    shape: Sequence[int] = (64, 64),
    num_classes: int = 2,
    raters: Sequence[str] = RATERS,
) -> Case:
    """One lesion on a textured background. Further classes are nested cores inside it.

    The image has a vessel only if a rater adds it. `write_phantoms` describes the raters.
    """
    _check_request(shape, num_classes, raters)
    rng = np.random.default_rng([seed, index])
    radius, glow_radius, vessel_radius = _radii(rng, tuple(shape))
    # From the whole lesion inwards, each class fills an equal share of it.
    shares = np.linspace(1, 0, num_classes)[:-1] ** (1 / len(shape))

    image = 0.22 + 0.035 * _texture(rng, shape, 0.09) + 0.02 * _texture(rng, shape, 0.025)
    glow = _soft_step(glow_radius, _HALO_REACH, 0.06)
    body = _soft_step(radius, 1.0, 0.1)
    contrast = rng.uniform(0.42, 0.52) * (1 + 0.06 * _texture(rng, shape, 0.03))
    image += 0.16 * glow * (1 - body) + contrast * body
    if any("vessel" in rater for rater in raters):
        image += 0.32 * _soft_step(vessel_radius, 1.0, 0.15) * (1 - body)
    for share in shares[1:]:
        image += 0.3 * _soft_step(radius, share, 0.05)
    image += rng.normal(0, 0.02, shape)

    # Drawn for every style, so that a rater's mask does not depend on who else is asked.
    jitter = dict(zip(RATERS, rng.normal(1, _REACH_JITTER, len(RATERS)), strict=True))
    missed = rng.random() < _MISS_RATE
    jitter |= dict(zip(OTHER_RATERS, rng.normal(1, _REACH_JITTER, len(OTHER_RATERS)), strict=True))
    masks = {}
    for rater in raters:
        mask = np.zeros(shape, np.uint8)
        if "halo" in rater:
            mask[glow_radius < _HALO_REACH * jitter[rater]] = 1
        if "vessel" in rater:
            mask[vessel_radius < jitter[rater]] = 1
        for label, share in enumerate(shares, 1):
            mask[radius < share * _REACH.get(rater, 1.0) * jitter[rater]] = label
        masks[rater] = np.zeros_like(mask) if rater == "forgetful" and missed else mask
    name = f"phantom{index:04d}"
    geometry = Geometry((1.0,) * len(shape), physical=True)
    return Case(name, name, image[None].astype(np.float32), masks, geometry, Path(name))


def _unlisted(folder: Path) -> list[Path]:
    files = [*folder.glob("phantom[0-9][0-9][0-9][0-9]*/*.nii.gz")]
    return [*files, folder / SPLITS_FILE] if files else []


PHANTOMS = ResultKind(SYNTHETIC_DATA_SET, _unlisted)


def write_phantoms(
    out: StrPath,
    *,
    cases: int = 200,
    shape: Sequence[int] = (64, 64),
    num_classes: int = 2,
    seed: int = 0,
    raters: Sequence[str] = RATERS,
    force: bool = False,
) -> Path:
    """Write a data set of phantoms with synthetic raters, as a folder of NIfTI files per case.

    Args:
        shape: (rows, columns) or (slices, rows, columns).
        num_classes: Counting the background.
        raters: "tight" stays inside a lesion's blurred edge, and "generous" outside it. The others
            follow it: "plain" does just that, "forgetful" misses a third of the lesions, "halo"
            adds the glow on one side, "vessel" a vessel on the other, and "halo-vessel" both.
        force: Replace the phantoms of an earlier call.

    Example:
        >>> folder = diffoseg.data.write_phantoms("discs", cases=3, raters=["tight", "halo"])
        >>> sorted(file.name for file in (folder / "phantom0000").iterdir())
        ['halo.nii.gz', 'image.nii.gz', 'tight.nii.gz']
    """
    _check_request(shape, num_classes, raters)
    if cases < 1:
        raise DiffosegError(f"cannot write {cases} phantoms.", "Ask for at least one.")
    held_out = max(1, round(0.15 * cases))
    splits = (["val"] * held_out + ["test"] * held_out)[: cases - 1]
    splits = ["train"] * (cases - len(splits)) + splits
    names = []
    with Output(out, PHANTOMS, force=force) as output:
        # Staged, since without its splits a part would read as a whole data set.
        output.replace([SPLITS_FILE], staged=True)
        for index in progress(range(cases), "Drawing phantoms"):
            case = make_phantom(
                index, seed=seed, shape=shape, num_classes=num_classes, raters=raters
            )
            with output.writing() as folder:
                write_volume(folder / case.id / "image", case.image, case.geometry, np.float32)
                for rater, mask in case.masks.items():
                    write_mask(folder / case.id / rater, mask, case.geometry)
            names.append(case.id)
        with output.writing() as folder:
            write_splits(folder, dict(zip(names, splits, strict=True)))
    return output.folder


def _check_request(shape: Sequence[int], num_classes: int, raters: Sequence[str]) -> None:
    if len(shape) not in (2, 3) or min(shape) < _SMALLEST_SIDE:
        raise DiffosegError(
            f"a phantom cannot have the shape {tuple(shape)}.",
            f"Give two or three sides of at least {_SMALLEST_SIDE}.",
        )
    if not 2 <= num_classes <= _MAX_CLASSES:
        raise DiffosegError(
            f"a phantom cannot have {num_classes} classes.",
            f"Ask for 2 to {_MAX_CLASSES}, counting the background.",
        )
    known = RATERS + OTHER_RATERS
    for rater in raters or ("",):
        if rater not in known:
            raise DiffosegError(f"{rater!r} is not a synthetic rater.", suggest(rater, known))


def _radii(rng: np.random.Generator, shape: tuple[int, ...]) -> tuple[np.ndarray, ...]:
    """Distance from the middle of the lesion, its glow and its vessel, each 1 on the outline."""
    dims = len(shape)
    size = rng.uniform(0.13, 0.19) * (1.15 if dims == 3 else 1)
    side = rng.normal(size=dims)
    side /= np.linalg.norm(side)
    centre = 0.5 + rng.uniform(-0.13, 0.13, dims) - 0.5 * size * side
    axes = np.meshgrid(*((np.arange(n) + 0.5) / n for n in shape), indexing="ij")
    turn = np.linalg.qr(rng.normal(size=(dims, dims)))[0] * rng.uniform(0.85, 1.2, dims)
    offsets = (np.stack(axes, axis=-1) - centre) / size

    def lobed(points: np.ndarray, depth: float) -> np.ndarray:
        distance = np.linalg.norm(points @ turn, axis=-1)
        waves = rng.normal(0, 2.2, (dims, 5))
        phases = (points / (distance[..., None] + 1e-6)) @ waves + rng.uniform(0, 2 * np.pi, 5)
        return distance * np.exp(depth * np.sin(phases).sum(axis=-1))

    along = np.clip(offsets @ -side, 0, _VESSEL_LENGTH - _VESSEL_RADIUS)
    vessel = np.linalg.norm(offsets + along[..., None] * side, axis=-1) / _VESSEL_RADIUS
    return lobed(offsets, 0.085), lobed(offsets - _HALO_SHIFT * side, 0.04), vessel


def _texture(rng: np.random.Generator, shape: Sequence[int], grain: float) -> np.ndarray:
    field = ndimage.gaussian_filter(rng.normal(size=shape), [grain * n for n in shape], mode="wrap")
    return (field - field.mean()) / field.std()


def _soft_step(radius: np.ndarray, edge: float, width: float) -> np.ndarray:
    return 0.5 - 0.5 * np.tanh((radius - edge) / (2 * width))
