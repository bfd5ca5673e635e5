"""The raters and blends that a user asks for by name."""

from collections.abc import Mapping, Sequence

from diffoseg.model import Model, Rater
from diffoseg.utils.errors import DiffosegError


def raters_by_name(model: Model, wanted: Rater | Sequence[Rater]) -> dict[str, Rater]:
    several = wanted if isinstance(wanted, Sequence) and not isinstance(wanted, str) else [wanted]
    named: dict[str, Rater] = {}
    for rater in several:
        if rater == "all" and model.raters and "all" not in model.raters:
            named |= {name: name for name in model.raters}
        elif rater is not None:
            if isinstance(rater, str) and "=" in rater and rater not in model.raters:
                rater = _parse_blend(rater)
            elif isinstance(rater, str) and "," in rater and rater not in model.raters:
                raise DiffosegError(
                    f"the model has no rater {rater!r}.", "For several raters, repeat --rater."
                )
            model.prompt_for(rater)
            blend = rater.items() if isinstance(rater, Mapping) else ()
            named[",".join(f"{name}={weight:g}" for name, weight in blend) or str(rater)] = rater
    return named


def _parse_blend(text: str) -> dict[str, float]:
    try:
        pairs = [part.rsplit("=", 1) for part in text.split(",")]
        blend = {name.strip(): float(weight) for name, weight in pairs}
    except ValueError:
        blend = {}
    if len(blend) != len(text.split(",")):
        raise DiffosegError(
            f"{text!r} is not a blend.",
            "Name each rater once, as in a=0.3,b=0.7. Names with commas blend only in Python.",
        )
    return blend
