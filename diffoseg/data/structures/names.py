"""Structures' names as people type them, and the observers' names within them."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from diffoseg.data.identifiers import identity
from diffoseg.data.listing import folded, natural
from diffoseg.utils.problems import some

# Between two digits a separator counts: PTV_5.4 is not PTV54.
_SEPARATORS = re.compile(r"(?<!\d)[-_ .]+|[-_ .]+(?!\d)")
_BREAK = re.compile(r"[-_ .]+")
_TARGET = re.compile(r"i?[gcpi]tv[pnt]?\d*")
_NUMBERED_OBSERVER = re.compile(r"(obs|observer|rater|reader|expert|dr|ro)\d+")
# Endings that say which part or which scan is meant, and so name no observer.
_QUALIFIER = re.compile(
    r"[lrpntabs]\d*|\d.*|[ivx]+[ab]?|lt|rt|li|re|left|right|both|bilat|ipsi|contra|total|all"
    r"|ant|post|sup|inf|lat|med|mid|upper|lower|[lr][uml]l|prox|dist|inner|outer|in|out|wall"
    r"|large|small|bag|loop|high|low|int|[hil][rd]|boost|eval|opt|ring|crop|prv\d*|old|new|copy"
    r"|final|pre|mass|o?edema|prim|primary|nodes?|nodal|ln|tumou?r|bed|cavity|necrosis|core"
    r"|ct|cbct|mri?|pet|t[12]\w*|flair|adc|dwi|4d|mip|insp|exp|cord|canal|sv"
    r"|prostate|breast|lung|liver|pelvis|neck|rectum"
)


def structure_identity(name: str) -> str:
    """A key under which Lung_L, lung-l and LungL are equal."""
    return identity(re.sub("[-_ ]+", "_", _SEPARATORS.sub("", folded(name)))) or name


def split_off(name: str, known: Iterable[str]) -> tuple[str, str] | None:
    """The one of `known` that `name` starts or ends with as whole words, and the rest of it."""
    by_key = {structure_identity(each): each for each in known}
    halves = [(name[: cut.start()], name[cut.end() :]) for cut in _BREAK.finditer(name)]
    matches = [
        (by_key[structure_identity(part)], rest)
        for head, tail in halves
        for part, rest in ((tail, head), (head, tail))
        if rest and structure_identity(part) in by_key
    ]
    return min(matches, key=lambda match: len(match[1]), default=None)


def observers_in(sets: Iterable[Iterable[str]]) -> list[str]:
    """Who the endings of names such as GTV_ana and GTV_bo stand for, if that is what they are."""
    found: dict[str, str] = {}
    for names in sets:
        endings: dict[str, dict[str, str]] = defaultdict(dict)
        for stem, ending in map(_last_word, names):
            if stem and not _QUALIFIER.fullmatch(folded(ending)):
                endings[structure_identity(stem)].setdefault(identity(ending), ending)
        shared = {stem: own for stem, own in endings.items() if len(own) > 1}
        stems = Counter(key for own in shared.values() for key in own)
        for stem, own in shared.items():
            repeated = sum(stems[key] > 1 for key in own) > 1
            if repeated or _TARGET.fullmatch(stem) or all(map(_NUMBERED_OBSERVER.fullmatch, own)):
                found = own | found
    return sorted(found.values(), key=natural)


def crossed_words(raters: Sequence[str]) -> tuple[list[str], list[str]] | None:
    """The two lists of words whose every pairing is a rater, as of ana_cup to bob_disc."""
    pairs = set(map(_last_word, raters))
    heads, tails = (sorted({pair[side] for pair in pairs}, key=natural) for side in (0, 1))
    is_grid = min(len(heads), len(tails)) > 1 and len(pairs) == len(heads) * len(tails)
    if not is_grid or "" in heads or all(map(str.isdigit, tails)):
        return None
    return heads, tails


def _last_word(name: str) -> tuple[str, str]:
    match = re.fullmatch(r"(.+?)[-_ .]+([^-_ .]+)", name)
    return (match[1], match[2]) if match else ("", name)


class StructureNames:
    """Gives each spelling one name: the user's if they gave one, and else the commonest."""

    def __init__(
        self, written: Iterable[str], rename: Mapping[str, str], chosen: Sequence[str] = ()
    ) -> None:
        self._exact = rename
        self._renamed = {structure_identity(old): new for old, new in rename.items()}
        self._counts = Counter(written)
        spellings = [*chosen, *rename.values(), *(n for n, _ in self._counts.most_common())]
        self._names = {structure_identity(name): name for name in reversed(spellings)}

    def __call__(self, written: str) -> str:
        name = self._exact.get(written) or self._renamed.get(structure_identity(written), written)
        return self._names.get(structure_identity(name), name)

    @property
    def spellings(self) -> dict[str, list[str]]:
        """Every structure, in order, with how the files write it."""
        joined: dict[str, list[str]] = defaultdict(list)
        for written in self._counts:
            joined[self(written)].append(written)
        return {name: joined[name] for name in sorted(joined, key=natural)}

    def warnings(self, used: Sequence[str]) -> list[str]:
        joined = [
            f"{name} from {' and '.join(map(repr, own))}"
            for name, own in self.spellings.items()
            if name in used and len(own) > 1
        ]
        warning = (
            f"Several names are read as one structure: {'; '.join(joined)}. "
            "data.rename joins or parts names."
        )
        return [warning] if joined else []

    def unmatched(self) -> str:
        """The names in the user's mapping that no file has."""
        met = set(map(structure_identity, self._counts))
        return some([old for old in self._exact if structure_identity(old) not in met])
