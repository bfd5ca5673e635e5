"""Structures' names as people type them, and the observers' names within them."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

from diffoseg.utils.names import folded, identity, natural
from diffoseg.utils.problems import some

# Between two digits a separator counts: PTV_5.4 is not PTV54.
_SEPARATORS = re.compile(r"(?<!\d)[-_ .]+|[-_ .]+(?!\d)")
_BREAK = re.compile(r"[-_ .]+")
_TARGET = re.compile(r"i?[gcpi]tv.*")
_NUMBER_OR_LETTER = re.compile(r"[01]?\d|(?![lrpnt])[a-z]", re.IGNORECASE)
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


def is_target(name: str) -> bool:
    return bool(_TARGET.fullmatch(folded(name)))


def split_off(name: str, known: Iterable[str]) -> tuple[str, str] | None:
    """The one of `known` that `name` has in brackets, or at either end, and the rest of it."""
    by_key = {structure_identity(each): each for each in known}
    rest, inner = _in_brackets(name)
    if rest and structure_identity(inner) in by_key:
        return by_key[structure_identity(inner)], rest
    halves = [(name[: cut.start()], name[cut.end() :]) for cut in _BREAK.finditer(name)]
    matches = [
        (by_key[structure_identity(part)], rest)
        for head, tail in halves
        for part, rest in ((tail, head), (head, tail))
        if rest and structure_identity(part) in by_key
    ]
    return min(matches, key=lambda match: len(match[1]), default=None)


def likely_observers(sets: Sequence[Sequence[str]]) -> list[str]:
    """The words that could be observers in names such as GTV_ana or GTV-1(AA), to suggest."""

    def first_word(name: str) -> tuple[str, str]:
        word, *rest = _BREAK.split(name, maxsplit=1)
        return "".join(rest), word

    def is_name(word: str) -> bool:
        return not _QUALIFIER.fullmatch(folded(word))

    attempts: list[tuple[Callable[[str], tuple[str, str]], Callable[[str], object]]] = [
        (_in_brackets, lambda word: folded(word) not in ("l", "r", "left", "right")),
        (last_word, is_name),
        (last_word, _NUMBER_OR_LETTER.fullmatch),
        (first_word, lambda word: is_name(word) and not is_target(word)),
    ]
    for strict in (True, False):
        for split, fits in attempts:
            words: dict[str, str] = {}
            for names in sets:
                pairs = [(stem, word) for stem, word in map(split, names) if stem and fits(word)]
                words = _alternatives(pairs, strict) | words
            if words:
                return sorted(words.values(), key=natural)
    return []


def _alternatives(pairs: Iterable[tuple[str, str]], strict: bool) -> dict[str, str]:
    """The words that share a stem. If `strict`, a target's, or with another stem too."""
    by_stem: dict[str, dict[str, str]] = defaultdict(dict)
    for stem, word in pairs:
        by_stem[structure_identity(stem)].setdefault(identity(word), word)
    shared = {stem: own for stem, own in by_stem.items() if len(own) > 1}
    stems = Counter(key for own in shared.values() for key in own)
    return {
        key: word
        for stem, own in shared.items()
        if not strict or is_target(stem) or sum(stems[key] > 1 for key in own) > 1
        for key, word in own.items()
    }


def _in_brackets(name: str) -> tuple[str, str]:
    """The name without its last brackets, and what they hold."""
    match = re.fullmatch(r"(.*?)[-_ .]*[(\[{]([^()\[\]{}]+)[)\]}]([^()\[\]{}]*)", name)
    return ((match[1] + match[3]).strip("-_ ."), match[2].strip()) if match else ("", name)


def crossed_words(raters: Sequence[str]) -> tuple[list[str], list[str]] | None:
    """The two lists of words whose every pairing is a rater, as of ana_cup to bob_disc."""
    pairs = set(map(last_word, raters))
    heads, tails = (sorted({pair[side] for pair in pairs}, key=natural) for side in (0, 1))
    is_grid = min(len(heads), len(tails)) > 1 and len(pairs) == len(heads) * len(tails)
    if not is_grid or "" in heads or all(map(str.isdigit, tails)):
        return None
    return heads, tails


def last_word(name: str) -> tuple[str, str]:
    match = re.fullmatch(r"(.+?)[-_ .]+([^-_ .]+)", name)
    return (match[1], match[2]) if match else ("", name)


class StructureNames:
    """Gives each spelling one name: the user's if they gave one, and else the commonest.

    Args:
        sets: The names that each rater has in each case. Two that stand together are two things,
            as Lung-GTV and Lung_GTV are, so such names are only ever matched exactly.
    """

    def __init__(
        self, sets: Iterable[Iterable[str]], rename: Mapping[str, str], chosen: Sequence[str] = ()
    ) -> None:
        listed = [set(names) for names in sets]
        self._counts = Counter(name for names in listed for name in sorted(names))
        self._apart = {
            key
            for names in (*listed, set(chosen))
            for key, count in Counter(map(structure_identity, names)).items()
            if count > 1
        }
        self._exact = rename
        self._renamed = {self._key(old): new for old, new in rename.items()}
        spellings = [*chosen, *rename.values(), *(n for n, _ in self._counts.most_common())]
        self._names = {self._key(name): name for name in reversed(spellings)}

    def __call__(self, written: str) -> str:
        name = self._exact.get(written) or self._renamed.get(self._key(written), written)
        return self._names.get(self._key(name), name)

    def is_renamed(self, name: str) -> bool:
        """Whether the user has given it to some of the files' names."""
        return name in map(self, self._exact.values())

    def _key(self, name: str) -> tuple[str, str]:
        key = structure_identity(name)
        return key, name if key in self._apart else ""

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
