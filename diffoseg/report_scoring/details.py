"""Whether two reports' accounts of one finding differ in location, severity or comparison."""

from collections.abc import Iterator

from diffoseg.report_scoring.findings import GRADES, SIDES, Finding

# The share of an error that a difference of one grade is.
SLIGHT = 0.5
_SIZE_RATIO, _TIP_MILLIMETRES = 1.5, 15


def paired(one: Finding, other: Finding, kind: str) -> Iterator[tuple[set[str], set[str]]]:
    """The values of a detail that both give: side by side where they can be, or else as a whole."""
    own, theirs = one.by_side(kind), other.by_side(kind)
    if sides := [side for side in SIDES if side in own and side in theirs]:
        yield from ((own[side], theirs[side]) for side in sides)
    elif own and theirs and ("" in own or "" in theirs or _sides(one) != _sides(other)):
        yield one.values(kind), other.values(kind)


def _sides(finding: Finding) -> set[str]:
    sides = finding.values("side")
    return sides if sides.issubset(SIDES) else set(SIDES)


def is_placed(finding: Finding) -> bool:
    return any(map(finding.values, ("side", "zone", "tip")))


def is_elsewhere(one: Finding, other: Finding, *, is_device: bool) -> bool:
    """Whether both say where it is, and differ."""
    leans = [each.values("side") - {"both", *SIDES} for each in (one, other)]
    if any(all(pair) and pair[0] != pair[1] for pair in ([_sides(one), _sides(other)], leans)):
        return True
    if any(a.isdisjoint(b) for kind in ("zone", "tip") for a, b in paired(one, other, kind)):
        return True
    gaps = [abs(float(a) - float(b)) for a in one.values("size") for b in other.values("size")]
    return is_device and min(gaps, default=0) > _TIP_MILLIMETRES


def severity_gap(one: Finding, other: Finding) -> float:
    """As a share of an error. It is 0 unless both give a grade, or both a size."""
    gaps = [0.0]
    for pair in paired(one, other, "severity"):
        own, theirs = (max(map(GRADES.index, each)) for each in pair)
        gaps.append(SLIGHT * abs(own - theirs))
    for pair in paired(one, other, "size"):
        smaller, larger = sorted(max(map(float, each)) for each in pair)
        gaps.append(float(larger > _SIZE_RATIO * smaller))
    return max(gaps)
