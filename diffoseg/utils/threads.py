"""Using the cores for work that NumPy, SciPy and the readers do outside Python's lock."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

# Each may hold a whole volume.
_MOST = 4


def in_threads(work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """The results in order. If any fails, the first error is raised."""
    if (count := min(os.cpu_count() or 1, _MOST, len(items))) < 2:
        return list(map(work, items))
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(work, items))
