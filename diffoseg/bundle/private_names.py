"""Structures' names that hold a patient's id, such as GTV_MRN7700. A run keeps their digests."""

import json
import re
import shlex
from collections.abc import Collection, Sequence
from pathlib import Path

from diffoseg.bundle.patients import Patients, spells_an_id
from diffoseg.data.identity.raters import name_raters
from diffoseg.data.layouts.discovery import discover
from diffoseg.data.layouts.search import Search
from diffoseg.data.options import DataOptions
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.problems import collect

BY_NAME = ("rename", "legend")


def hidden(
    options: DataOptions, patients: Patients, ids: Sequence[str]
) -> tuple[DataOptions, Patients]:
    """With those entries of the settings moved to `patients.names`."""
    names, withheld = dict(patients.names), set(patients.withheld)
    for key in BY_NAME:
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
