"""Cases shared among the processes of `torchrun`, so that all of them finish or all fail."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeVar

from diffoseg.utils.distributed import DistributedContext

T = TypeVar("T")
R = TypeVar("R")

# Items per process between meetings: enough to even out their costs, and few enough to hear of an
# error soon.
_ROUND = 8


def shared(context: DistributedContext, work: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
    """`map(work, items)` in every process, with each item worked on by only one of them."""
    step = _ROUND * context.size if context.size > 1 else 1
    for start in range(0, len(items), step):
        batch = items[start : start + step]
        own: list[R] = []
        context.each(partial(own.extend, map(work, batch[context.rank :: context.size])))
        parts = context.gather(own)
        # Popped, so that a result is not held while the next one is made.
        yield from (parts[index % context.size].pop(0) for index in range(len(batch)))
