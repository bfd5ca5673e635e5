"""Write docs/settings.md from the settings' declarations.

python scripts/settings_page.py
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from diffoseg.config import Config
from diffoseg.networks.methods import METHODS, is_built_in
from diffoseg.utils.settings import Settings

PAGE = Path(__file__).resolve().parents[1] / "docs/settings.md"

_OPENING = """\
<!-- scripts/settings_page.py writes this page. Edit the settings' declarations instead. -->
# Settings

Later sources win: the preset, `--config FILE` (YAML or JSON, in UTF-8) or `--config RUN`,
`--set KEY=VALUE`, then flags. In Python, pass `config=` and `overrides=`.

    diffoseg train DATA --out RUN --set consensus.law=single --set 'train.patch_size=[64,64]'

```yaml
consensus:
  law: single
train:
  patch_size: [64, 64]
```

A setting that is given twice, or could have no effect, is an error. `auto` is derived from the
training patients, printed, and stored with the model. The `input`, `network` and `diffusion`
settings are fixed once Stage I is trained. The defaults are those of `fast`.
"""
_HEADINGS = {
    "data": "Data\n\n[Your data](data.md) says when you need these.",
    "input": "Input",
    "consensus": "Targets",
    "network": "Method\n\nA key that names [methods](method.md#other-methods) is theirs alone.",
    "diffusion": "Diffusion",
    "augment": "Augmentation\n\nAll of it is in plane. Under 1,000 cases are scarce, LIDC aside. "
    "Objects are few in under 30\npictures of one each.",
    "train": "Training",
}


def page() -> str:
    kinds = sorted(filter(is_built_in, METHODS))
    rows: dict[str, dict[tuple[str, str], list[str]]] = {}
    for config in (Config(), *(Config().updated({"network.kind": kind}) for kind in kinds)):
        for key, default, description in _declared(config):
            owners = rows.setdefault(key, {}).setdefault((default, description), [])
            if config.network.kind not in owners:
                owners.append(config.network.kind)
    parts = [_OPENING, _table({k: v for k, v in rows.items() if "." not in k}, len(kinds))]
    for section, heading in _HEADINGS.items():
        starts = ("network.", "prompts.") if section == "network" else (f"{section}.",)
        own = {key: rows[key] for start in starts for key in rows if key.startswith(start)}
        parts += [f"## {heading}\n", _table(own, len(kinds))]
    return "\n".join(parts)


def _declared(settings: Settings, prefix: str = "") -> Iterator[tuple[str, str, str]]:
    for name, field in type(settings).model_fields.items():
        if isinstance(value := getattr(settings, name), Settings):
            yield from _declared(value, f"{name}.")
        elif not field.description:
            raise ValueError(f"{prefix}{name} has no description")
        else:
            default = field.get_default(call_default_factory=True)
            text = field.description.removesuffix(".")
            choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
            if others := [f"`{each}`" for each in choices if each != default and each not in text]:
                text += f". Or {', '.join(others)}"
            yield prefix + name, _shown(default), text


def _shown(value: Any) -> str:
    return "" if value in ((), {}, None) else json.dumps(value).strip('"').removesuffix(".0")


def _table(rows: dict[str, dict[tuple[str, str], list[str]]], methods: int) -> str:
    lines = ["| Key | Default | Meaning |", "|---|---|---|"]
    for key, variants in rows.items():
        for (default, description), owners in variants.items():
            whose = f" ({', '.join(owners)})"
            if len(owners) > methods / 2:
                others = sorted(set(filter(is_built_in, METHODS)) - set(owners))
                whose = f" (not {', '.join(others)})" if others else ""
            lines.append(f"| `{key}`{whose} | {default} | {description} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
