"""Dividing patients, never slices, into training, validation and test."""

import csv
import hashlib
import io
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from diffoseg.data.layouts.found import Found
from diffoseg.data.options import DataOptions
from diffoseg.data.tables import read_table
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.files import write_text
from diffoseg.utils.names import case_id, folded, identity
from diffoseg.utils.problems import some
from diffoseg.utils.tables import inert

SPLITS = ("train", "val", "test")
SPLITS_FILE = "splits.csv"
_SPELLINGS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_HELD_OUT_SHARE = 0.1
_FEWEST_WITH_TEST = 5
_DPERSONA_SEED = 1337
_DPERSONA_FOLDS = 4


def split_named(name: str) -> str | None:
    return _SPELLINGS.get(folded(name))


def parse_split(name: str, line: int, path: Path) -> str:
    split = split_named(name)
    if split is None:
        raise DiffosegError(f"line {line} has the split {name!r}.", "Use train, val or test.", path)
    return split


def write_splits(folder: Path, splits: Mapping[str, str]) -> None:
    rows = [("patient", "split"), *((inert(name), split) for name, split in splits.items())]
    # Some spreadsheets would start a new cell, and so perhaps a formula, at a bare semicolon.
    odd = set("".join(splits)) & set(";\t\r")
    text = io.StringIO()
    quoting: Any = csv.QUOTE_ALL if odd else csv.QUOTE_MINIMAL
    csv.writer(text, quoting=quoting, lineterminator="\n").writerows(rows)
    write_text(folder / SPLITS_FILE, text.getvalue())


def assign_splits(found: Found, path: Path, options: DataOptions) -> tuple[dict[str, str], str]:
    """Each patient's split, and where it came from. Faults are added to `found.problems`."""
    patients = list(dict.fromkeys(item.patient for item in found.items))
    shuffled = _shuffled(patients, options.split_seed)
    if options.fold is not None:
        test, origin = _fold(patients, shuffled, options)
        splits = dict.fromkeys(patients, "train") | dict.fromkeys(test, "test")
    elif listed := _listed_splits(found, path, patients):
        splits, origin = listed, SPLITS_FILE
    elif any(item.split for item in found.items):
        pairs = ((item.patient, item.split) for item in found.items if item.split)
        splits = _complete(_one_split_each(pairs, found, path), patients, found, path)
        origin = "the data's own split"
    else:
        test = _held_out(shuffled) if len(patients) >= _FEWEST_WITH_TEST else []
        splits = dict.fromkeys(patients, "train") | dict.fromkeys(test, "test")
        origin = f"drawn by patient with seed {options.split_seed}"
    training = [patient for patient in shuffled if splits[patient] == "train"]
    if "val" not in splits.values() and len(training) > 1:
        splits |= dict.fromkeys(_held_out(training), "val")
        if not origin.startswith("drawn"):
            origin += ", with validation patients drawn from training"
    return splits, origin


def _shuffled(patients: Sequence[str], seed: int) -> list[str]:
    # By digest, so that the order is the same everywhere and a new patient moves few others.
    return sorted(patients, key=lambda name: hashlib.sha256(f"{seed}:{name!a}".encode()).digest())


def _held_out(shuffled: Sequence[str]) -> list[str]:
    return list(shuffled[: max(1, round(_HELD_OUT_SHARE * len(shuffled)))])


def _fold(patients: list[str], shuffled: list[str], options: DataOptions) -> tuple[list[str], str]:
    if isinstance(options.fold, str):
        fold, folds = int(options.fold[-1]), _DPERSONA_FOLDS
        order = [
            patients[i] for i in np.random.RandomState(_DPERSONA_SEED).permutation(len(patients))
        ]
        origin = f"D-Persona's fold {fold}"
    else:
        fold, folds, order = options.fold or 0, options.folds, shuffled
        origin = f"fold {fold} of {folds} by patient"
    if fold >= folds:
        raise DiffosegError(
            f"there is no fold {fold} among {folds} folds.",
            f"Set data.fold from 0 to {folds - 1}, or raise data.folds.",
        )
    if folds > len(patients):
        raise DiffosegError(
            f"{len(patients)} patients cannot fill {folds} folds.", "Lower data.folds."
        )
    return [order[i] for i in np.array_split(np.arange(len(order)), folds)[fold]], origin


def _listed_splits(found: Found, path: Path, patients: list[str]) -> dict[str, str] | None:
    folders = [found.folder] if path.is_file() else [path, found.folder]
    files = (file for folder in folders for file in sorted(folder.iterdir()))
    file = next((file for file in files if file.name.lower() == SPLITS_FILE), None)
    if file is None:
        return None
    # A case's folder stands for its patient, whose DICOM id few users know.
    names = {item.id: item.patient for item in found.items} | {name: name for name in patients}
    known = {identity(spelled(name)): names[name] for spelled in (inert, str) for name in names}
    pairs = []
    try:
        rows = read_table(file, ("patient", "split"))
    except DiffosegError as error:
        found.problems.append(error)
        return dict.fromkeys(patients, "train")
    for row in rows:
        # A folder's name is escaped in its case's id, but people type it as they see it.
        typed = row.cells["patient"]
        if name := known.get(identity(typed)) or known.get(identity(case_id(typed))):
            try:
                pairs.append((name, parse_split(row.cells["split"], row.line, file)))
            except DiffosegError as error:
                found.problems.append(error)
                pairs.append((name, "train"))
    if not pairs and path.is_file():
        found.notes.append(f"{file} names none of these patients, so it is not used.")
        return None
    return _complete(_one_split_each(pairs, found, file), patients, found, file)


def _one_split_each(pairs: Iterable[tuple[str, str]], found: Found, path: Path) -> dict[str, str]:
    splits: dict[str, str] = {}
    for patient, split in dict.fromkeys(pairs):
        if splits.setdefault(patient, split) != split:
            found.problems.append(
                DiffosegError(
                    f"the patient {patient} is in two splits, {splits[patient]} and {split}.",
                    "Put all of a patient's cases in one split, or scores will flatter the model. "
                    "Letter case, spaces and leading zeros do not tell patients apart.",
                    path,
                )
            )
    return splits


def _complete(
    splits: dict[str, str], patients: list[str], found: Found, path: Path
) -> dict[str, str]:
    missing = [patient for patient in patients if patient not in splits]
    if missing:
        found.problems.append(
            DiffosegError(
                f"gives no split for {some(missing)}.",
                "Put every patient in train, val or test.",
                path,
            )
        )
    return {patient: splits.get(patient, "train") for patient in patients}
