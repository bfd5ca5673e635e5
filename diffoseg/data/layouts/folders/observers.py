"""Who drew a structure set or a SEG: whom its folder or file is named after, or else its header."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from itertools import combinations
from operator import attrgetter

from diffoseg.data.layouts.folders.dicom_files import Outlines
from diffoseg.data.layouts.folders.members import is_reserved, without_case
from diffoseg.data.listing import Place
from diffoseg.data.structure_names import structure_identity
from diffoseg.io import split_suffix
from diffoseg.utils.names import composed, identity, tidied

_UID = re.compile(r"(\d+\.){4,}\d+")
# What exports number their files and folders with: UIDs, hashes, and TCIA's studies and series.
_SERIAL = re.compile(
    rf".*{_UID.pattern}.*|(?=.*\d)[-0-9a-f]{{8,}}|\d+(\.\d+)?-(.*-)?\d+|\d\d-\d\d-\d{{4}}-.*",
    re.IGNORECASE,
)
_KIND = r"rs|rt|rtss|rt[-_ ]?struct\w*|struct\w*([-_ ]sets?)?|str|ss|seg|segmentation"
# What says no more than which kind of thing it is, and perhaps which of them.
_GENERIC = re.compile(
    rf"({_KIND}|dicom|dcm|im|img|image|file|ser|series|study|se|st|ct|mr|plan)?[-_. \d]*"
    r"|[a-z]{1,3}\d{4,}",
    re.IGNORECASE,
)


class Reading:
    """A file of outlines in its case, with each thing that may name its observer.

    Args:
        folders: Those that it lies in and its scan does not, outermost first.
        case_names: What the case and its patient are called.
    """

    def __init__(self, outlines: Outlines, folders: Place, case_names: tuple[str, ...]) -> None:
        self.place, self.folders, self.case_names = outlines.place, folders, case_names
        contents = outlines.contents
        self.stem = self.without_case(split_suffix(outlines.path.name)[0])
        self.label = self.without_case(tidied(contents.label))
        self.operator = tidied(contents.operator.replace("^", " "))
        self.description = self.without_case(tidied(outlines.header.description))
        self.by_hand = set(contents.drawn) - contents.machine_made
        self.structures = set(map(structure_identity, self.by_hand or contents.drawn))

    def own_folders(self) -> list[str]:
        """Innermost first."""
        return [self.without_case(name) for name in reversed(self.folders) if not is_reserved(name)]

    def any_name(self) -> str:
        """Its folder's or its file's, also if that is a number."""
        stem = _UID.sub("", self.stem).strip("-_. ")
        return next((name for name in (*self.own_folders(), stem) if not is_serial(name)), "")

    def without_case(self, name: str) -> str:
        """Eclipse puts the kind of file before the patient, as in RS.case07.ana."""
        name = composed(name)
        for case in filter(None, map(composed, self.case_names)):
            name = re.sub(rf"(?i)^({_KIND})[-_ .]+(?={re.escape(case)}[-_ .]+.)", "", name)
            name = without_case(name, case)
        return name

    def names_someone(self, name: str) -> bool:
        is_case = identity(name) in map(identity, self.case_names)
        return not (is_case or is_serial(name) or _GENERIC.fullmatch(name))


Cases = Sequence[Sequence[Reading]]
Naming = Callable[[Reading], str]


def is_serial(name: str) -> bool:
    return bool(_SERIAL.fullmatch(name))


def name_observers(cases: Cases) -> list[list[str]]:
    """Each file's observer. Two files of a case share a name if nothing tells them apart."""
    readings = [each for case in cases for each in case]
    # A folder that holds everyone's outlines is nobody's.
    common: set[str] = set()
    if not _tells_apart(cases, lambda each: "anyone"):
        common = set(readings[0].folders).intersection(*(each.folders for each in readings))
    holding = Counter(place for case in cases for place in {each.place for each in case})
    names, exported = {}, set()
    for each in readings:
        is_flat = holding[each.place] > 1  # In a flat export, a file's name is the system's.
        if is_flat or any(map(is_serial, (*each.folders, each.stem))):
            exported.add(each)
        each.folders = tuple(name for name in each.folders if name not in common)
        given = each.own_folders() + ([] if is_flat else [each.stem])
        names[each] = next(filter(each.names_someone, given), "")
    known = set(names.values())
    for each in [each for each, name in names.items() if not name]:
        # The only observer of a case has a copy of its scan, in a folder named as elsewhere.
        names[each] = next((name for name in each.place if name in known), "")
    unnamed = [own for case in cases if (own := [each for each in case if not names[each]])]
    naming = _best_naming(unnamed, any(not names[each] for each in exported))
    return [[names[each] or naming(each) or each.stem for each in case] for case in cases]


def _best_naming(cases: Cases, exported: bool) -> Naming:
    """The first that tells each case's files apart, if possible with names that recur."""
    by_label = _label_or_operator(cases)
    # A consensus that was imported again has no operator, and must not decide for the people.
    by_people = [own for case in cases if (own := [each for each in case if each.by_hand])]
    if not exported and all(len(case) < 2 for case in cases):
        return Reading.any_name
    cases = by_people or cases
    readings = [each for case in cases for each in case]
    in_header: list[Naming] = [by_label, attrgetter("operator")]
    namings = in_header.copy()
    # Where labels name people, one that comes twice is two versions, and no second person.
    if all(len({by_label(r) for r in case if r.names_someone(r.label)}) < 2 for case in cases):
        namings += [attrgetter("description"), Reading.any_name]
    namings = [each for each in namings if all(map(each, readings)) and _tells_apart(cases, each)]
    # Labels such as CT_1 and CT_2 are dealt out in the order of export.
    namings.sort(key=lambda naming: not any(each.names_someone(naming(each)) for each in readings))
    recurring = [naming for naming in namings if _recurs(cases, naming)]
    # A file's name that is new in every case of an export is no observer's.
    trusted = [naming for naming in namings if naming in in_header or not exported]
    best = next(iter(recurring + trusted), by_label)
    return lambda each: best(each) or by_label(each)


def _label_or_operator(cases: Cases) -> Naming:
    operators = defaultdict(set)
    for number, case in enumerate(cases):
        for each in case:
            operators[number, each.label].add(each.operator)
    shared = {label for (_, label), own in operators.items() if len(own - {""}) > 1}
    return lambda each: (each.operator if each.label in shared else "") or each.label


def _tells_apart(cases: Cases, naming: Naming) -> bool:
    """One observer may keep different structures in different files, but not one in two."""
    return not any(
        identity(naming(one)) == identity(naming(other)) and one.structures & other.structures
        for case in cases
        for one, other in combinations(case, 2)
    )


def _recurs(cases: Cases, naming: Naming) -> bool:
    counts = Counter(name for case in cases for name in {identity(naming(r)) for r in case})
    return len(cases) < 2 or 2 * sum(n for n in counts.values() if n > 1) > counts.total()
