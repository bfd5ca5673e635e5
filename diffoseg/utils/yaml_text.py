"""Settings as YAML, without the readings of YAML 1.1 that change what people typed."""

import re
from pathlib import Path
from typing import Any

import yaml

from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.files import StrPath, read_at_most

MAX_SETTINGS_BYTES, MAX_VALUES = 2**20, 100_000
_TAG = "tag:yaml.org,2002:"


def read_yaml(path: StrPath, example: str) -> dict[str, Any]:
    """A YAML or JSON file of values by name. `example` is the fix for one that is not."""
    try:
        content = parse_yaml(read_at_most(Path(path), MAX_SETTINGS_BYTES, example))
    except OSError as error:
        raise DiffosegError(
            f"cannot be read ({error.strerror}).", "Check the path.", path
        ) from None
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise DiffosegError(f"{line}{error.problem}.", example, path) from None
    except yaml.YAMLError:
        raise DiffosegError("is not a text file in UTF-8.", example, path) from None
    if not isinstance(content, dict | None):
        raise DiffosegError("does not hold settings by name.", example, path)
    return content or {}


def parse_yaml(text: str | bytes, key: str = "") -> Any:
    """Raises `yaml.YAMLError`.

    Args:
        key: The setting that `text` is the value of, if it is not a whole file.
    """
    loader = yaml.SafeLoader(text)
    # Editors indent JSON with tabs, which YAML forbids.
    loader.buffer = loader.buffer.expandtabs(2)
    try:
        if (root := loader.get_single_node()) is None:
            return None
        _revise(root, key)
        return loader.construct_document(root)
    except RecursionError:
        raise yaml.MarkedYAMLError(problem="it is nested too deeply") from None
    except ValueError as error:
        raise yaml.MarkedYAMLError(problem=str(error)) from None
    finally:
        loader.dispose()


def _revise(root: yaml.Node, key: str) -> None:
    waiting = [(root, key)]
    # Aliases are counted each time, because a few lines of them can stand for gigabytes.
    for node, place in waiting:
        if len(waiting) > MAX_VALUES:
            raise yaml.MarkedYAMLError(problem=f"it is over the limit of {MAX_VALUES:,} values")
        if isinstance(node, yaml.MappingNode):
            _refuse_repeats(node)
            for name, value in node.value:
                # The start of a key says enough, and the whole would grow with each alias.
                inner = f"{place}.{name.value}".removeprefix(".")[:16]
                waiting += [(name, place), (value, inner)]
        elif isinstance(node, yaml.SequenceNode):
            waiting += [(value, place) for value in node.value]
        else:
            _retag(node, place)


def _retag(node: yaml.Node, place: str) -> None:
    kind = node.tag.removeprefix(_TAG)
    if kind not in ("int", "float", "bool", "timestamp"):
        return
    # The data's settings hold names, such as 010, 1.10 and NO. Each setting's type reads the text.
    if place.startswith("data.") or kind == "timestamp" or ":" in node.value:
        node.tag = f"{_TAG}str"
    elif kind == "int":
        node.value = re.sub(r"^([-+]?)0+(?=\d)", r"\1", node.value)


def _refuse_repeats(node: yaml.MappingNode) -> None:
    """PyYAML would let a repeated key silently replace the first, and a whole section with it."""
    seen = set()
    for key, _ in node.value:
        if not isinstance(key, yaml.ScalarNode) or key.value in seen:
            what = (
                f"{key.value} appears twice" if isinstance(key.value, str) else "a key is no name"
            )
            raise yaml.MarkedYAMLError(problem=what, problem_mark=key.start_mark)
        seen.add(key.value)
