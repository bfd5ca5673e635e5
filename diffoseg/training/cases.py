"""The cases of a training run: opened, checked, noted in its record as digests, and cached."""

import hashlib
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain, repeat
from pathlib import Path
from typing import IO

import numpy as np
import torch
from monai.transforms import Compose

from diffoseg.bundle.patients import image_digest, spells_an_id
from diffoseg.bundle.pipeline import preprocessing, transformed
from diffoseg.bundle.record import Record
from diffoseg.bundle.reopening import reopen, with_exact_split, with_own_split
from diffoseg.bundle.spec import ModelSpec
from diffoseg.config import Config
from diffoseg.config.dataset import DataSummary
from diffoseg.data.case import Case, CaseFiles
from diffoseg.data.dataset import Dataset
from diffoseg.data.digests import case_digest, digest_of
from diffoseg.data.opening import DataSource
from diffoseg.data.validation.survey import CaseStats, Survey
from diffoseg.model import Model
from diffoseg.networks.backbones import BackboneFactory
from diffoseg.training.balance import training_groups
from diffoseg.transforms.lesion_crops import as_lesion_crops
from diffoseg.transforms.resampling import resample_masks
from diffoseg.utils.boxes import round_up
from diffoseg.utils.console import log, progress
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.labels import MISSING
from diffoseg.utils.settings import AUTO

_LESION_POINTS = 64
_ALIGNMENT = 64


class TrainingData:
    """A run's cases. Those whom the model of an earlier `record` held out stay held out.

    Attributes:
        found: The data as it was opened.
        dataset: Its cases as the model learns from them, or holds them out.
        named: The `data.` settings that the user gave.
        repeats: How often the user's dataset holds each training case.
        groups: Each training case's, with `train.balance`.
        images: The digest of each case's, once the `findings` have read it.
    """

    def __init__(
        self,
        source: DataSource,
        config: Config,
        named: Collection[str],
        record: Record | None,
        *,
        is_same_run: bool = False,
    ) -> None:
        if record is None or (source.options is not None and not is_same_run):
            found = source.open(config.data)
        else:
            found = reopen(source, config.data, named, record.spec, record.patients)
            if is_same_run:
                found = with_exact_split(found, record.patients)
            elif (as_before := with_own_split(found, record.patients, named)).select("train"):
                found = as_before
        # A run begun before format 5 has no classes for the readings that lack a structure.
        complete = not (is_same_run and record and record.cases_digest is None)
        dataset = _only_given_cases(found.as_classes(complete=complete), source)
        dataset = as_lesion_crops(dataset, record.facts) if record else dataset
        self.found, self.named = found, named
        self.dataset = read_once(dataset, config.train.cache_gb * 2**30)
        self.repeats = [source.cases[e.id] if source.cases else 1 for e in dataset.select("train")]
        self.groups = training_groups(dataset, config.train.balance or ())
        self._contents: dict[str, str] = {}
        self.images: dict[str, str | None] = {}

    @cached_property
    def findings(self) -> Survey:
        """Reads every case, and refuses bad ones."""
        training = {entry.id for entry in self.dataset.select("train")}

        def note(case: Case) -> None:
            if case.id in training:
                self._contents[case.id] = case_digest(case)
            self.images[case.id] = image_digest(case)

        findings = Survey(self.dataset, check=note, as_classes=True)
        findings.raise_problems()
        _refuse_raters_named_after_patients(findings, self.dataset.path)
        return findings

    def spec(
        self,
        config: Config,
        earlier: Model | None,
        backbone: BackboneFactory | None,
        kept: Collection[str],
        device: torch.device,
    ) -> ModelSpec:
        """Of the model that learns these cases. One that continues another has their raters.

        Args:
            kept: The settings that stay as they are, even if they do not suit these cases.
        """
        dataset, findings = self.dataset, self.findings
        # The model reads all later data as this was read: these structures, in this order.
        read_with = dataset.options.updated({"structures": dataset.structures})
        config = config.model_copy(update={"data": read_with})
        if earlier is None:
            data = DataSummary.of(dataset, findings, config.input.spatial_dims, backbone)
        else:
            earlier.check_structures(dataset)
            _refuse_other_model(config, earlier, findings, dataset.path)
            backbone = earlier.network.options.user_backbone
            data = DataSummary.of(dataset, findings, earlier.spec.dims, backbone)
            raters = {"raters": data.fingerprint.raters}
            data = replace(data, fingerprint=earlier.spec.fingerprint.model_copy(update=raters))
        data = replace(data, on_gpu=device.type == "cuda")
        return ModelSpec(
            _suited(config, data, kept, is_new=not earlier).derived(data), data.fingerprint
        )

    def figures(self) -> str:
        """What a checkpoint of format 4 or earlier knows of its training cases."""
        cases = [
            (case.id, case.shape, case.raters, case.union_size, case.disputed_size, case.maximum)
            for case in self.findings.cases
            if case.split == "train"
        ]
        return hashlib.sha256(repr(cases).encode()).hexdigest()

    def noted_in(self, record: Record) -> Record:
        """`record` with the digests of these cases, once the `findings` have read them."""
        found, entries = self.found, self.dataset.entries
        withheld = {key for key in record.patients.withheld if key not in self.named}
        is_subset = found.options.cases is not None or "cases" in withheld
        patients = record.patients.with_split(entries, found.entries if is_subset else ())
        training = [entry for entry in entries if entry.split == "train"]
        # A synthetic case tells of all whom its generator learnt from.
        others = found.learnt_from if any(entry.source for entry in training) else ()
        patients = patients.with_trained(
            {*(entry.patient for entry in training), *others},
            (self.images.get(entry.id) for entry in training),
            found.options.patient,
        )
        changes = {"withheld": tuple(withheld), "held_out": self._held_out()}
        patients = patients.model_copy(update=changes)
        record = record.model_copy(update={"patients": patients, "cases_digest": self._digest()})
        return record.shareable(name for e in found.entries for name in (e.id, e.patient))

    def is_that_of(self, record: Record) -> bool:
        if record.cases_digest is not None:
            return record.cases_digest == self._digest()
        # Before format 5, a finished run kept only its patients.
        training, own = self.dataset.select("train"), record.patients
        known = own.splits_of(training)
        counts = {len({entry.patient for entry in training}), len(training)}
        all_known = all(known.get(entry.id) == "train" for entry in training)
        return all_known and len(own.split["train"]) in counts

    def _held_out(self) -> dict[str, str]:
        """By the images as they are found, since that is when a split is settled."""
        splits = {}
        for entry in (entry for entry in self.found.entries if entry.split != "train"):
            with suppress(DiffosegError):  # Training has no need of a test case.
                if digest := self.images.get(entry.id) or image_digest(entry.load()):
                    splits[digest] = entry.split
        return dict(sorted(splits.items()))

    def _digest(self) -> str:
        entries = self.dataset.select("train")
        each = (self._contents.get(e.id) or case_digest(e.load()) for e in entries)
        return digest_of(*chain(*map(repeat, each, self.repeats)), *self.groups)


def _suited(config: Config, data: DataSummary, kept: Collection[str], *, is_new: bool) -> Config:
    """Settings from another run or a preset are derived anew where they would spoil this data."""
    unsuited = {}
    if is_new and not config.input.shows(data):
        unsuited["the intensities are on another scale"] = ["input.normalisation", "input.window"]
    if True in (config.augment.flips, config.augment.turns) and data.paired:
        keys = ["augment.flips", "augment.turns", *["input.position"] * is_new]
        unsuited["some structures keep to their sides, as left and right organs do"] = keys
    for reason, keys in unsuited.items():
        if set(keys).isdisjoint(kept):
            log.warning("%s, so these are derived anew: %s.", reason, ", ".join(keys))
            config = config.updated(dict.fromkeys(keys, AUTO))
        else:
            log.warning("%s, so check these: %s.", reason, ", ".join(keys))
    return config


def _refuse_other_model(config: Config, earlier: Model, findings: Survey, path: Path) -> None:
    had = earlier.config.flat()
    for section in ("input", "network", "diffusion"):
        if values := [
            f"{key} is {value}, not {had.get(key)}"
            for key, value in config.changes_from(earlier.config).items()
            if key.startswith(f"{section}.")
        ]:
            raise DiffosegError(
                f"the {section} settings differ from those of the model that training starts from "
                f"({'; '.join(values)}).",
                "Leave them out, or train a new model.",
            )
    known = earlier.spec.fingerprint
    if findings.cases[0].priors != known.priors:
        cause = f"the model that training starts from has {known.priors} channel(s) of data.prior."
        raise DiffosegError(cause, "Give data with as many, or train a new model.", path)
    if findings.channels != known.channels or not set(findings.labels) <= set(known.labels):
        raise DiffosegError(
            f"has {findings.channels} channel(s) and the labels {list(findings.labels)}, but the "
            f"model that training starts from has {known.channels} and {list(known.labels)}.",
            "Train a new model on this data.",
            path,
        )


def _refuse_raters_named_after_patients(findings: Survey, path: Path) -> None:
    """Such a rater is one file's name. The model could not learn them, and would keep the id."""
    cases: dict[str, list[CaseStats]] = defaultdict(list)
    for case in findings.cases:
        for rater in case.raters:
            cases[rater].append(case)
    for rater, (first, *others) in cases.items():
        is_of_one = all(other.patient == first.patient for other in others)
        if is_of_one and spells_an_id(rater, [first.id, first.patient]):
            raise DiffosegError(
                f"the rater {rater!r} has a patient's id in their name, and a model keeps none.",
                "Give each rater's masks one name in every case, or list them in a table.",
                path,
            )


def _only_given_cases(dataset: Dataset, source: DataSource) -> Dataset:
    """Of a user's dataset, only the training cases that it holds. The held-out ones all stay."""
    if source.cases is None:
        return dataset
    entries = [e for e in dataset.entries if e.split != "train" or e.id in source.cases]
    if not any(entry.split == "train" for entry in entries):
        raise DiffosegError(
            "the dataset holds no case of the train split, and the others are held out.",
            'Make it with split="train", or move patients in splits.csv.',
            source.path,
        )
    return replace(dataset, entries=entries)


def read_once(cohort: Dataset, limit_bytes: float) -> Dataset:
    """Training cases that are read, as far as they fit, are kept until they are next asked for."""
    kept: dict[str, Case] = {}

    def load(entry: CaseFiles) -> Case:
        nonlocal limit_bytes
        if entry.id in kept:
            return kept.pop(entry.id)
        case = entry.load()
        limit_bytes -= case.image.nbytes + len(case.raters) * case.image[0].size
        if limit_bytes >= 0:
            kept[entry.id] = case
        return case

    entries = [
        replace(entry, load=partial(load, entry)) if entry.split == "train" else entry
        for entry in cohort.entries
    ]
    return replace(cohort, entries=entries)


class CaseCache:
    """Cases prepared once for a run: in memory up to a limit, and on disk beyond it.

    It lasts for one command, so it cannot serve a file that has since changed. What goes
    to disk lies in a file with no name, so that not even a kill leaves images in `folder`.

    Attributes:
        points: For each case, some pixels that a rater marked, (P, axes).
        areas: For each case, how many pixels each rater marked, (M,).
        undrawn: For each case, as in `Case`, (M,).
    """

    def __init__(
        self, entries: Sequence[CaseFiles], spec: ModelSpec, folder: Path, limit_bytes: float
    ) -> None:
        self.ids = [entry.id for entry in entries]
        self.points: list[np.ndarray] = []
        self.areas: list[np.ndarray] = []
        self.undrawn: list[list[int]] = []
        self.bytes_in_memory = 0
        self._file: IO[bytes] | None = None
        self._places: dict[int, list[tuple[np.dtype, int, tuple[int, ...]]]] = {}
        self._held: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        steps = preprocessing(spec, position=False).build()
        for index, entry in enumerate(progress(entries, "Preparing cases")):
            image, raters = _prepared(case := entry.load(), steps, spec)
            self.undrawn.append([case.undrawn.get(name, 0) for name in spec.fingerprint.raters])
            del case  # Or two large volumes would be held at once.
            self.points.append(_lesion_points(raters))
            self.areas.append(marked_areas(raters))
            if self.bytes_in_memory + image.nbytes + raters.nbytes <= limit_bytes:
                self.bytes_in_memory += image.nbytes + raters.nbytes
                self._held[index] = image, raters
            else:
                self._places[index] = [self._store(array, folder) for array in (image, raters)]

    def arrays(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """A normalised image (C, *S) and its raters' classes (M, *S)."""
        # Mapping reads only the patch that is cut, and holds nothing once that is copied.
        if self._file is None or index in self._held:
            return self._held[index]
        image, raters = (
            np.memmap(self._file, dtype, "c", offset, shape)
            for dtype, offset, shape in self._places[index]
        )
        return image, raters

    def _store(self, array: np.ndarray, folder: Path) -> tuple[np.dtype, int, tuple[int, ...]]:
        if self._file is None:
            self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        # An odd offset would leave the next array's numbers unaligned.
        offset = self._file.seek(round_up(self._file.tell(), _ALIGNMENT))
        self._file.write(np.ascontiguousarray(array).data)
        self._file.flush()
        return array.dtype, offset, array.shape


def _prepared(case: Case, steps: Compose, spec: ModelSpec) -> tuple[np.ndarray, np.ndarray]:
    image = transformed(steps, {"image": case})["image"].as_subclass(torch.Tensor)
    raters = torch.from_numpy(case.stack(spec.fingerprint.raters, spec.fingerprint.labels))
    raters = resample_masks(raters, image.shape[1:])
    return image.half().numpy(), raters.numpy()


def marked_areas(raters: np.ndarray) -> np.ndarray:
    """(M, *S) classes -> (M,) counts of foreground pixels. NaN for a rater who is missing."""
    return np.array([np.nan if m.flat[0] == MISSING else np.count_nonzero(m) for m in raters])


def _lesion_points(raters: np.ndarray) -> np.ndarray:
    marked = np.flatnonzero(raters.max(0) > 0)
    chosen = marked[np.linspace(0, len(marked) - 1, min(len(marked), _LESION_POINTS)).astype(int)]
    return np.stack(np.unravel_index(chosen, raters.shape[1:]), axis=1).astype(np.int32)
