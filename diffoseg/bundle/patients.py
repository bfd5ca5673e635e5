"""A model's patients, as digests: enough to know one again, and no list to read."""

import hashlib
import json
import re
import secrets
import shlex
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, Protocol, Self

from pydantic import Field

from diffoseg.data.case import Case, CaseFiles
from diffoseg.data.dataset import SPLITS
from diffoseg.data.layouts.discovery import Search, discover
from diffoseg.data.options import DataOptions
from diffoseg.data.profiles import LIDC
from diffoseg.data.raters import name_raters
from diffoseg.data.structure_names import structure_identity
from diffoseg.utils.console import log
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.names import identity
from diffoseg.utils.problems import collect
from diffoseg.utils.settings import Settings

# Ids are short, so only the time of each guess protects them. scrypt's N is 2 to this power.
COST = 11
_BYTES = 8
_SHORTEST_ID = 3
_UID = re.compile(r"(\d+\.){4}\d+")


class Named(Protocol):
    """A case in any of its forms."""

    @property
    def id(self) -> str: ...

    @property
    def patient(self) -> str: ...


class Patients(Settings):
    """`"id" in patients` says whether the model was trained on that patient.

    Attributes:
        salt: None for a model of format 4 or earlier, whose ids are read in clear.
        split: The last training run's patients, by split.
        trained: Those that any stage has learnt from, in this run or before it.
        images: The digests of the images that were learnt from.
        held_out: The split of each image that the last training run did not learn from.
        namings: Each `data.patient` that the patients in `trained` were named by.
        names: The entries of `data.rename` and `data.legend` that may name a patient, by digest.
        listed: The cases that `data.cases` kept.
        withheld: The `data.` settings that are not stored, because they would name patients.
        by_case_id: Some ids are from format 4 or earlier, which took a case's folder for its
            patient even where DICOM names one.
        public_ids: Every id in `trained` has the form of LIDC-IDRI's.
    """

    salt: str | None = Field(default_factory=lambda: secrets.token_hex(16))
    cost: Annotated[int, Field(ge=1, le=14)] = Field(default_factory=lambda: COST)
    split: dict[str, tuple[str, ...]] = Field(default_factory=dict)
    trained: tuple[str, ...] = ()
    images: tuple[str, ...] = ()
    held_out: dict[str, str] = Field(default_factory=dict)
    namings: tuple[str | None, ...] = ()
    names: dict[str, dict[str, int | str]] = Field(default_factory=dict)
    listed: tuple[str, ...] = ()
    withheld: tuple[str, ...] = ()
    by_case_id: bool = False
    public_ids: bool = True

    @classmethod
    def in_clear(cls, split: Mapping[str, Sequence[str]], trained: Sequence[str]) -> Self:
        return cls(
            salt=None,
            split={name: tuple(map(identity, ids)) for name, ids in split.items()},
            trained=tuple(map(identity, trained)),
            by_case_id=True,
            public_ids=all(map(_is_public, trained)),
        )

    def __contains__(self, patient: str) -> bool:
        return self._key(patient) in self.trained

    def seen(self, entries: Iterable[CaseFiles], others: Iterable[CaseFiles] = ()) -> list[str]:
        """The patients of `entries` that were learnt from, known by their id or by an image.

        Args:
            others: Further cases, since an older model may know a patient by another case's id.
        """
        entries, images = list(entries), set(self.images)
        asked = {entry.patient for entry in entries}
        patients = self.seen_by_id([*entries, *(e for e in others if e.patient in asked)])
        for entry in entries if images else ():
            with suppress(DiffosegError):  # Whoever uses the case reports it.
                if entry.patient not in patients and image_digest(entry.load()) in images:
                    patients.add(entry.patient)
        return sorted(patients)

    def seen_by_id(self, entries: Iterable[Named]) -> set[str]:
        trained, seen = set(self.trained), set()
        for case in entries:
            found = filter(None, (patient_in(case.id, pattern) for pattern in self.namings))
            if not trained.isdisjoint([*self._keys(case), *map(self._key, found)]):
                seen.add(case.patient)
        return seen

    def splits_by_image(self, entries: Iterable[CaseFiles]) -> dict[str, str]:
        """As `splits_of`, for cases that have been renamed."""
        known, splits = self.held_out | dict.fromkeys(self.images, "train"), {}
        for entry in entries if self.held_out else ():
            with suppress(DiffosegError):  # Whoever uses the case reports it.
                if split := known.get(image_digest(entry.load()) or ""):
                    splits[entry.id] = split
        return splits

    def splits_of(self, entries: Iterable[Named]) -> dict[str, str]:
        """By case id, for the cases whose patient the last training run had."""
        splits = {key: name for name in reversed(SPLITS) for key in self.split.get(name, ())}
        return {e.id: splits[key] for e in entries for key in self._keys(e) if key in splits}

    def listed_among(self, cases: list[CaseFiles]) -> list[CaseFiles]:
        """Those that `data.cases` kept, if any. Where only patients are known, all of theirs."""
        if listed := set(self.listed):
            kept = [case for case in cases if self._case_key(case) in listed]
        else:
            known = self.splits_of(cases)
            kept = [case for case in cases if case.id in known]
        if kept:
            log.info("The model's data.cases keeps %d cases. data.cases=null reads all.", len(kept))
        return kept or cases

    def digested(self) -> Self:
        if self.salt is not None:
            return self
        salted = type(self)(by_case_id=self.by_case_id, public_ids=self.public_ids)
        return salted._with(
            split={name: salted._sorted_keys(ids) for name, ids in self.split.items()},
            trained=salted._sorted_keys(self.trained),
        )

    def with_split(self, entries: Sequence[CaseFiles], listed: Iterable[CaseFiles]) -> Self:
        own = self.digested()
        split = {n: own._sorted_keys(e.patient for e in entries if e.split == n) for n in SPLITS}
        return own._with(split=split, listed=tuple(sorted(map(own._case_key, listed))))

    def with_trained(
        self, patients: Collection[str], images: Iterable[str | None], naming: str | None = None
    ) -> Self:
        own = self.digested()
        return own._with(
            namings=tuple(dict.fromkeys((*own.namings, naming))),
            trained=tuple(sorted({*own.trained, *own._sorted_keys(patients)})),
            images=tuple(sorted({*own.images, *filter(None, images)})),
            public_ids=own.public_ids and all(map(_is_public, patients)),
        )

    def patient_key(self, patient: str) -> str:
        """The digest of an id."""
        return self._key(patient)

    def name_key(self, name: str) -> str:
        """The digest of a structure's name."""
        return self._key(structure_identity(name))

    def _with(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)

    def _key(self, name: str) -> str:
        name = identity(name)
        return name if self.salt is None else _slow_digest(name, self.salt, self.cost)

    def _sorted_keys(self, names: Iterable[str]) -> tuple[str, ...]:
        return tuple(sorted(set(map(self._key, names))))

    def _keys(self, case: Named) -> list[str]:
        if self.by_case_id and not _is_public(case.patient):
            return [self._key(case.patient), self._key(case.id)]
        return [self._key(case.patient)]

    def _case_key(self, case: Named) -> str:
        # Keyed by the patient's slow digest, so that thousands of slices cost no more time.
        text = f"{self._key(case.patient)} {identity(case.id)!a}"
        return hashlib.sha256(text.encode()).digest()[:_BYTES].hex()


def image_digest(case: Case) -> str | None:
    """Of the pixels alone, whatever their number type. Blank images tell nobody apart."""
    if not case.has_image or case.image.min() == case.image.max():
        return None
    total = hashlib.sha256(repr(case.volume_shape).encode())
    for channel in case.image:
        for plane in channel if channel.ndim == 3 else [channel]:
            total.update(plane.astype("<f4", order="C").data)
    return total.digest()[:_BYTES].hex()


def patient_in(case: str, pattern: str | None) -> str | None:
    """Whom `data.patient` finds in a case's id."""
    with suppress(re.error):
        if pattern and (match := re.search(pattern, case)):
            return match[1 if match.re.groups else 0]
    return None


def spells_an_id(text: str, ids: Iterable[str]) -> bool:
    """Ids like 7 or P1 would be found by chance, and tell nobody who is meant."""
    text = identity(text)
    return any(len(name) >= _SHORTEST_ID and name in text for name in map(identity, ids))


def naming_patients(options: DataOptions, ids: Sequence[str]) -> tuple[str, ...]:
    """The settings that hold a path, a series' UID, or one of `ids`."""
    texts = {"patient": options.patient or "", "image": ",".join(options.image)}
    named = {key: bool(text) and spells_an_id(text, ids) for key, text in texts.items()}
    named |= {"cases": options.cases is not None, "series": bool(_UID.search(options.series or ""))}
    named["attributes"] = options.attributes is not None
    return tuple(key for key, is_private in named.items() if is_private)


def pattern_withheld(path: Path) -> DiffosegError:
    return DiffosegError(
        "the model was trained with a data.patient that spells out ids, so it keeps none.",
        "Give that setting again, or pass --set data.patient=null for other data.",
        path,
    )


def without(settings: Iterable[str]) -> dict[str, Any]:
    """The overrides that put these `data.` settings back to their defaults."""
    return {f"data.{key}": getattr(DataOptions(), key) for key in settings}


def _is_public(patient: str) -> bool:
    return bool(LIDC.public_ids and LIDC.public_ids.fullmatch(patient))


@lru_cache(maxsize=2**16)
def _slow_digest(name: str, salt: str, cost: int) -> str:
    text, spice = (each.encode(errors="backslashreplace") for each in (name, salt))
    return hashlib.scrypt(text, salt=spice, n=2**cost, r=8, p=1, dklen=_BYTES).hex()


def hidden(
    options: DataOptions, patients: Patients, ids: Sequence[str]
) -> tuple[DataOptions, Patients]:
    """With structures' names that hold an id, such as GTV_MRN7700, moved to `patients.names`."""
    names, withheld = dict(patients.names), set(patients.withheld)
    for key in ("rename", "legend"):
        entries, earlier = getattr(options, key), names.pop(key, {})
        texts = {name: name for name in entries if not name.startswith("#")}
        if key == "rename":
            texts = {old: f"{old},{new}" for old, new in entries.items()}
        spelt = {name for name, text in texts.items() if spells_an_id(text, ids)}
        if not (spelt or key in withheld):
            continue
        own = names[key] = dict(earlier) if key in withheld else {}
        # The same table may name patients who are not in this data.
        private = spelt | {
            name
            for name in texts
            if key == "rename" or re.search(r"\d", name) or patients.name_key(name) in own
        }
        for name in private:
            value = entries[name]
            if key == "legend" or value in options.structures or not spells_an_id(value, ids):
                own[patients.name_key(name)] = value
        kept = {name: value for name, value in entries.items() if name not in private}
        options = options.model_copy(update={key: kept})
        withheld.add(key)
    changes = {"names": names, "withheld": tuple(sorted(withheld))}
    return options, patients.model_copy(update=changes)


def restored(
    options: DataOptions,
    named: Collection[str],
    stored: DataOptions,
    patients: Patients,
    path: Path,
) -> DataOptions:
    """With the hidden entries for the names that the files at `path` have."""
    keys = [key for key in patients.names if key not in named]
    if not keys:
        return options
    written = {name: patients.name_key(name) for name in _names_at(path, options)}
    for key in keys:
        known = patients.names[key]
        found = {name: known[digest] for name, digest in written.items() if digest in known}
        entries = getattr(stored, key) | found
        if key == "legend" and written and not entries and len(set(known.values())) > 1:
            example = json.dumps({name: label for label, name in enumerate(written, 1)})
            setting = shlex.quote(f"data.legend={example}")
            raise DiffosegError(
                "none of its segments has a name that the model was trained with.",
                f"Give each the model's label, as in --set {setting}.",
                path,
            )
        options = options.updated({key: entries})
    return options


def _names_at(path: Path, options: DataOptions) -> list[str]:
    plain = options.updated({"structures": (), "rename": {}, "legend": {}})
    found = discover(Search(path, plain, need_images=False))
    name_raters(found)
    names = {name for own in found.spellings.values() for name in own}
    for file in (file for item in found.entries for file in item.mask_files):
        with collect([]):  # A damaged file is reported when it is read.
            names.update(file.contents.drawn if file.contents else ())
    return sorted(names)
