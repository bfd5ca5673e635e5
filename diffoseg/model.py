"""A trained model: images in, masks out."""

import copy
import math
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any

import torch
from monai.data import MetaTensor
from torch import Tensor

from diffoseg.bundle import pipeline
from diffoseg.bundle.calibration import Calibration
from diffoseg.bundle.checkpoint import load_tensors
from diffoseg.bundle.patients import Patients
from diffoseg.bundle.pipeline import new_network
from diffoseg.bundle.record import RECORD, WEIGHTS, Record, read_record
from diffoseg.bundle.shipped import model_folder
from diffoseg.bundle.spec import ModelSpec
from diffoseg.config import Config
from diffoseg.data.case import Case, CaseFiles
from diffoseg.data.dataset import Dataset
from diffoseg.data.profiles import DataProfile
from diffoseg.inference.batches import as_array, each_image, given_masks
from diffoseg.inference.prepared import PreparedImage, Transform
from diffoseg.inference.shared_batch import SharedBatch
from diffoseg.inferers.diffusion import CategoricalDiffusionInferer, batch_like
from diffoseg.inferers.windows import ReferenceMask
from diffoseg.io.regions import members
from diffoseg.named_raters.correction import WorkingGrid
from diffoseg.named_raters.inferer import Blend, RaterInferer
from diffoseg.named_raters.prompt import Prompt, load_prompts
from diffoseg.networks.backbones import BackboneFactory, is_users, stored_form
from diffoseg.networks.base import MultiRaterNetwork
from diffoseg.outputs import finish_commit
from diffoseg.transforms.resampling import resample_masks
from diffoseg.utils.defaults import NUM_SAMPLES, SEED
from diffoseg.utils.devices import DeviceName, batch_factor, choose_device
from diffoseg.utils.errors import DiffosegError, suggest, whole_number
from diffoseg.utils.files import StrPath
from diffoseg.utils.installed import shipped_bundles

Rater = str | Mapping[str, float] | None

_BATCH_PIXELS = 2**20
_RESTORE = "Restore it from a copy, or train again."


class Model:
    """Draws the masks that a panel, or one of its raters, might draw. Get one from `load`.

    Attributes:
        preprocessing, network, inferer, postprocessing: The parts that an image passes through.
    """

    def __init__(
        self,
        network: MultiRaterNetwork,
        spec: ModelSpec,
        path: Path,
        training_patients: Patients,
        adapted: Mapping[str, Prompt] | None = None,
        calibration: Calibration | None = None,
    ) -> None:
        self.calibration = calibration
        self.spec, self.path, self.training_patients = spec, path, training_patients
        self.preprocessing: Transform = pipeline.preprocessing(spec).build()
        self.network = network.eval()
        self.inferer: CategoricalDiffusionInferer = pipeline.inferer(spec).build()
        self.postprocessing: Transform = pipeline.postprocessing().build()
        self.trained_raters = () if network.prompt_block is None else spec.fingerprint.raters
        self.adapted = dict(adapted or {})
        self.grid = WorkingGrid.of(spec)

    def __repr__(self) -> str:
        return f"Model({str(self.path)!r}, preset={self.config.preset!r}, raters={self.raters})"

    @property
    def raters(self) -> list[str]:
        """The raters that can be asked for: those of Stage II in order, then any adapted ones."""
        return [*self.trained_raters, *self.adapted]

    @property
    def prompts(self) -> dict[str, Prompt]:
        return {name: Prompt(n) for n, name in enumerate(self.trained_raters)} | self.adapted

    @property
    def labels(self) -> tuple[int, ...]:
        """The training files' label value for each class. Masks hold positions in this."""
        return self.spec.fingerprint.labels

    @property
    def structures(self) -> tuple[str, ...]:
        """The named structures, if it was trained on any. Bit n of a label is set in the n-th."""
        return self.spec.config.data.structures

    def unpack(self, masks: Tensor) -> dict[str, Tensor]:
        """Classes of any shape, as booleans for each named structure, or for each `label_N`."""
        tables = members(self.labels, self.structures).items()
        return {
            name: torch.from_numpy(table).to(masks.device)[masks.int()] for name, table in tables
        }

    def check_structures(self, cohort: Dataset) -> None:
        """For whatever takes the data's labels as this model's."""
        own, theirs = self.structures, cohort.structures
        if own != theirs and max(len(own), len(theirs), len(self.labels) - 1) > 1:
            raise DiffosegError(
                f"is read with the structures {list(theirs)}, but the model has {list(own)}.",
                "Give data with the model's structures, or name one with data.structures.",
                cohort.path,
            )

    @property
    def config(self) -> Config:
        return self.spec.config

    @property
    def profile(self) -> DataProfile:
        return self.spec.fingerprint.profile

    @property
    def device(self) -> torch.device:
        return next(self.network.parameters()).device

    def sample(
        self,
        images: Any,
        num_samples: int = NUM_SAMPLES,
        *,
        rater: Rater = None,
        steps: int | None = None,
        seed: int = SEED,
        spacing: Sequence[float] | None = None,
        representative: bool = False,
        given: Any = None,
        given_by: str | None = None,
    ) -> Tensor:
        """Independent draws: (B, C, *S) -> (B, N, *S) uint8 classes, on the device of `images`.

        An image's masks depend on that image and the seed, not on the rest of the batch.

        Args:
            images: Intensities as the training files store them. A 2-D model also takes
                volumes, slices first, and draws each sample as one rater throughout.
            rater: None for the panel, a name in `raters`, or weights by name for a blend.
            steps: Denoising steps, if not the model's own number.
            spacing: Millimetres per pixel along each axis of S. By default that of an item of
                `MultiRaterDataset`, or else the training data's.
            representative: Cover the range evenly, from tight to generous, in place of drawing
                independently. Scores of the two kinds do not compare.
            given: (B, *S) classes that someone drew on these images. The result is then what
                `rater`, or the rest of the panel, would have drawn on the same case.
            given_by: Who drew `given`, if it was one of `raters`.
        """
        options: dict[str, Any] = {"rater": rater, "steps": steps, "seed": seed}
        masks = [
            self.sample_case(one, num_samples=num_samples, representative=representative, **options)
            for one in self.batched(self._prepare_batch(images, spacing, given, given_by, rater))
        ]
        return batch_like(masks, images)

    def segment(
        self,
        images: Any,
        rater: Rater = None,
        *,
        steps: int | None = None,
        seed: int = SEED,
        spacing: Sequence[float] | None = None,
        given: Any = None,
        given_by: str | None = None,
    ) -> Tensor:
        """The mask with the best expected Dice, which may be empty: (B, C, *S) -> (B, *S)."""
        batch = self.batched(self._prepare_batch(images, spacing, given, given_by, rater))
        masks = [self.segment_case(one, rater=rater, steps=steps, seed=seed) for one in batch]
        return batch_like(masks, images)

    def sample_case(
        self,
        case: Case | PreparedImage,
        *,
        num_samples: int,
        rater: Rater = None,
        steps: int | None = None,
        seed: int = SEED,
        representative: bool = False,
    ) -> Tensor:
        count = whole_number("num_samples", num_samples, least=1)
        inferer = self.inferer_for(case, steps, seed)
        draw = inferer.representatives if representative else inferer.samples
        masks = draw(self.blend_for(rater), count)
        return inferer.image.postprocessed(masks, self.postprocessing, len(self.labels))

    def segment_case(
        self,
        case: Case | PreparedImage,
        *,
        rater: Rater = None,
        steps: int | None = None,
        seed: int = SEED,
    ) -> Tensor:
        inferer = self.inferer_for(case, steps, seed)
        mask = inferer.best(self.blend_for(rater))
        return inferer.image.postprocessed(mask[None], self.postprocessing, len(self.labels))[0]

    def prepare(self, source: Case | MetaTensor) -> PreparedImage:
        image = PreparedImage.of(source, self.preprocessing)
        return replace(image, identity=(self.inferer.digest(image.inputs), 0))

    def batched(self, images: Iterable[PreparedImage]) -> Iterator[PreparedImage]:
        """The same images, but each is encoded only once, and small ones are sampled together.

        Their masks stay the same. Do not keep them while the network trains.
        """
        most = _BATCH_PIXELS * batch_factor(self.device)
        waiting: list[PreparedImage] = []
        for image in images:
            if waiting and _sizes(image) != _sizes(waiting[0]):
                yield from _shared(waiting)
            waiting.append(image)
            if (len(waiting) + 1) * max(map(math.prod, _sizes(image))) > most:
                del image
                yield from _shared(waiting)
        yield from _shared(waiting)

    def batched_cases(
        self, entries: Iterable[CaseFiles]
    ) -> Iterator[tuple[CaseFiles, Case, PreparedImage]]:
        """Reads only as far ahead as one batch needs."""
        read: deque[tuple[CaseFiles, Case]] = deque()

        def prepared(entry: CaseFiles) -> PreparedImage:
            read.append((entry, entry.load()))
            return self.prepare(read[-1][1])

        return ((*read.popleft(), image) for image in self.batched(map(prepared, entries)))

    def with_given(self, image: PreparedImage, mask: Tensor, given_by: str | None) -> PreparedImage:
        """`image`, with the (*S) classes that someone drew on it."""
        # To the network, an adapted rater is a stranger.
        weights, known = self.prompt_for(given_by), len(self.trained_raters)
        rater = torch.zeros(known) if weights is None else weights[:known]
        mask = resample_masks(mask[None], image.inputs.shape[1:])[0]
        return replace(image, reference=ReferenceMask(mask, rater))

    def inferer_for(self, case: Case | PreparedImage, steps: int | None, seed: int) -> RaterInferer:
        image = self.prepare(case) if isinstance(case, Case) else case
        batched = self.config.diffusion.sampler == "batched"
        inferer = self.inferer.replace(steps=self.steps_or_default(steps), _batched=batched)
        seed = whole_number("seed", seed, least=0)
        return RaterInferer(inferer, self.network, self.grid, image, seed)

    def steps_or_default(self, steps: int | None) -> int:
        if steps is None:
            return self.config.diffusion.steps
        steps = whole_number("steps", steps, least=1)
        if steps not in (1, self.config.diffusion.steps) and not self.network.diffuses:
            cause = f"steps is {steps}, but the {self.config.network.kind} network takes no steps."
            raise DiffosegError(cause, "Leave steps out.", self.path)
        return steps

    def prompt_for(self, rater: Rater) -> Tensor | None:
        """Weights on `raters` that sum to 1, or None for the panel."""
        if rater is None:
            return None
        if not self.raters:
            raise DiffosegError(
                "this model has Stage I only, so it cannot draw as one rater.",
                "Leave the rater out, or run `diffoseg train` on it with --stage 2.",
                self.path,
            )
        blend = rater if isinstance(rater, Mapping) else {rater: 1.0}
        for name in blend:
            if name not in self.raters:
                fix = suggest(str(name), self.raters)
                raise DiffosegError(f"the model has no rater {name!r}.", fix, self.path)
        weights = [blend.get(name, 0.0) for name in self.raters]
        if not all(isinstance(w, Real) and 0 <= w < math.inf for w in weights) or not any(weights):
            raise DiffosegError(
                f"{dict(blend)} is not a blend.", "Give weights of 0 or more, not all of them 0."
            )
        scaled = torch.tensor([float(weight / max(weights)) for weight in weights])
        return scaled / scaled.sum()

    def blend_for(self, rater: Rater) -> Blend:
        weights = self.prompt_for(rater)
        if weights is None:
            return [(Prompt(None), 1.0)]
        pairs = zip(self.prompts.values(), weights.tolist(), strict=True)
        return [(prompt, weight) for prompt, weight in pairs if weight]

    def check_takes_given(self) -> None:
        if not self.trained_raters or not self.network.options.given:
            raise DiffosegError(
                "this model has not learnt to draw from a given mask.",
                "With the fast network and cases that two raters read, run `diffoseg train DATA "
                "--init MODEL --stage 2 --set prompts.given=true --out NEW`.",
                self.path,
            )

    def _prepare_batch(
        self,
        images: Any,
        spacing: Sequence[float] | None,
        given: Any,
        given_by: str | None,
        rater: Rater,
    ) -> Iterator[PreparedImage]:
        if given is None and given_by is not None:
            raise DiffosegError("given_by is set, but given is not.", "Pass that rater's mask.")
        if given is not None:
            self.check_takes_given()
            if given_by is not None and given_by == rater:
                cause = f"the mask of {rater!r} is the given one."
                raise DiffosegError(cause, "Ask for another rater.")
            shape = as_array(images).shape
            given = given_masks(given, (*shape[:1], *shape[2:]), len(self.labels))
        copies: Counter[object] = Counter()
        for index, source in enumerate(each_image(images, spacing)):
            image = self.prepare(source)
            digest = image.identity[0]
            # Copies of one image in a batch are independent draws too.
            image = replace(image, identity=(digest, copies[digest]))
            copies[digest] += 1
            yield image if given is None else self.with_given(image, given[index], given_by)


def _sizes(image: PreparedImage) -> tuple[tuple[int, ...], ...]:
    return tuple(image.inputs.shape[1:]), image.output_size


def _shared(images: list[PreparedImage]) -> Iterator[PreparedImage]:
    """Empties `images` as it goes, so that none is held for longer than its user needs it."""
    batch = SharedBatch([image.inputs for image in images], [image.identity for image in images])
    for index in range(len(images)):
        yield replace(images.pop(0), batch=(batch, index))


def load(
    model: StrPath | Model, *, device: DeviceName = None, backbone: BackboneFactory | None = None
) -> Model:
    """The model in a run folder or a bundle, on `device` or else the fastest device present.

    "lidc" names the shipped bundle, unless the working folder holds a run of that name.

    Args:
        backbone: What `train` was given, if that was not one of MONAI's networks.
    """
    if isinstance(model, Model):
        return model if device is None else _moved(model, choose_device(device))
    folder = model_folder(model)
    record, weights = read_model(folder)
    stored = record.config.network.backbone
    if backbone is not None and not is_users(stored) and stored_form(backbone)[0] != stored:
        raise DiffosegError(
            f"was trained with {stored or 'the default encoder'}, not with this backbone.",
            "Leave backbone out.",
            folder,
        )
    try:
        network = new_network(record.spec, backbone, prompts=has_prompts(weights))
    except DiffosegError as error:
        raise DiffosegError(error.cause, error.fix, folder) from error.__cause__
    return with_weights(network, weights, record, folder, device)


def _moved(model: Model, device: torch.device) -> Model:
    if model.device == device:
        return model
    moved = copy.copy(model)
    moved.network = copy.deepcopy(model.network)
    moved.network.place(device)
    return moved


def read_model(folder: Path) -> tuple[Record, dict]:
    finish_commit(folder)
    if not (folder / RECORD).is_file():
        raise _not_a_model(folder)
    return read_record(folder), load_tensors(folder / WEIGHTS, _RESTORE)


def has_prompts(weights: dict) -> bool:
    return any(str(name).startswith("prompt_block.") for name in weights)


def with_weights(
    network: MultiRaterNetwork, weights: dict, record: Record, folder: Path, device: DeviceName
) -> Model:
    try:
        network.load_state_dict(weights)
    except DiffosegError as error:
        raise DiffosegError(error.cause, error.fix, folder / WEIGHTS) from None
    except (RuntimeError, AttributeError):
        cause, fix = f"does not hold the weights of the network in {RECORD}.", _RESTORE
        if is_users(network.options.backbone):
            cause = "does not hold the weights of this backbone."
            fix = "Pass the backbone that it was trained with, with the same arguments."
        raise DiffosegError(cause, fix, folder / WEIGHTS) from None
    if not all(tensor.isfinite().all() for tensor in weights.values()):
        raise DiffosegError("holds NaN or infinite weights.", _RESTORE, folder / WEIGHTS)
    network.place(choose_device(device))
    adapted = load_prompts(folder, record, network.options.num_raters)
    return Model(network, record.spec, folder, record.patients, adapted, record.calibration)


def _not_a_model(path: Path) -> DiffosegError:
    fix = "Give the folder that `diffoseg train` wrote."
    if not path.exists():
        trained = [name for name, home in shipped_bundles().items() if (home / WEIGHTS).is_file()]
        fix += f" Or name a shipped model: {', '.join(trained)}." if trained else ""
        return DiffosegError("there is no such model folder.", fix, path)
    has_begun = (path / WEIGHTS).exists() or (path / "training").exists()
    if (path / "configs/train.json").is_file() and not has_begun:
        return DiffosegError(
            "is a bundle with no weights, so it cannot draw masks.",
            "Train with its configs/train.json, and use the run folder that this writes.",
            path,
        )
    nearby = (
        run for run in (*path.parents[:2], *sorted(path.glob("*"))) if (run / RECORD).is_file()
    )
    if run := next(nearby, None):
        fix += f" Did you mean {run}?"
    elif (path / "training").is_dir():
        fix += " If this run was interrupted, finish it with --resume."
    return DiffosegError(f"is not a trained model: it has no {RECORD}.", fix, path)
