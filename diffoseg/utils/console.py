"""Messages and progress bars. Both go to standard error, which keeps results pipeable."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import TypeVar

from rich.console import Console
from rich.progress import track

T = TypeVar("T")

log = logging.getLogger("diffoseg")
# Markup is off because messages quote users' file and rater names.
console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        console.print(prefix + record.getMessage())


log.addHandler(_ConsoleHandler())
log.setLevel(log.level or logging.INFO)


@contextmanager
def errors_only() -> Iterator[None]:
    level = log.level
    log.setLevel(max(level, logging.ERROR))
    try:
        yield
    finally:
        log.setLevel(level)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def shows_progress() -> bool:
    """Bars need a terminal, or a notebook with widgets. In a log file they would be noise."""
    can_draw = find_spec("ipywidgets") is not None if console.is_jupyter else console.is_terminal
    return can_draw and log.isEnabledFor(logging.INFO)


def progress(items: Iterable[T], description: str, total: int | None = None) -> Iterator[T]:
    hidden = not shows_progress()
    yield from track(items, description, total, console=console, transient=True, disable=hidden)
