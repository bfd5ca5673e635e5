"""The processes that `torchrun` started, or this one alone."""

import atexit
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import torch
from torch import distributed

from diffoseg.utils.console import errors_only
from diffoseg.utils.devices import DeviceName, choose_device
from diffoseg.utils.errors import DiffosegError

T = TypeVar("T")
R = TypeVar("R")

# The others wait while the main one reads a large data set. torchrun notices a dead process itself.
_PATIENCE = timedelta(hours=12)
# Items per process between meetings: enough to even out their costs, and few enough to hear of an
# error soon.
_ROUND = 8


@dataclass(frozen=True)
class DistributedContext:
    """Every process must make the same calls in the same order.

    Attributes:
        hosts: A group that talks between CPUs, so that agreeing never waits for a GPU.
    """

    device: torch.device
    rank: int = 0
    size: int = 1
    hosts: Any = None

    @property
    def is_main(self) -> bool:
        """Only the main process writes and prints."""
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Every process's value, by rank, for every process."""
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value, group=self.hosts)
        return values

    def each(self, work: Callable[[], T]) -> T:
        """Do `work` in every process. Bad input in any of them is raised in all."""
        try:
            result = work()
        except (DiffosegError, OSError) as error:
            self.gather(error)
            raise
        for elsewhere in self.gather(None):
            if elsewhere is not None:
                raise elsewhere
        return result

    def on_main(self, work: Callable[[], T]) -> T:
        """Do `work` once, and give every process its result or its error."""
        result: Any = self.each(work if self.is_main else lambda: None)
        return self.gather(result)[0]

    def map_stream(
        self, work: Callable[[Sequence[T]], Iterable[R]], items: Sequence[T]
    ) -> Iterator[R]:
        """`work(items)`, which yields a result for each, with each item in only one process."""
        if self.size == 1:
            yield from work(items)
            return
        step = _ROUND * self.size
        for start in range(0, len(items), step):
            batch = items[start : start + step]
            own: list[R] = []
            self.each(partial(own.extend, work(batch[self.rank :: self.size])))
            parts = self.gather(own)
            # Popped, so that a result is not held while the next one is made.
            yield from (parts[index % self.size].pop(0) for index in range(len(batch)))

    def largest(self, numbers: Sequence[float]) -> list[float]:
        """The maximum of each number over the processes. Quick enough for every iteration."""
        if self.size == 1:
            return list(numbers)
        shared = torch.tensor(numbers, dtype=torch.float64)
        distributed.all_reduce(shared, distributed.ReduceOp.MAX, group=self.hosts)
        return shared.tolist()


@contextmanager
def distributed_context(device: DeviceName = None) -> Iterator[DistributedContext]:
    """Join torchrun's other processes, if there are any, each on its own GPU."""
    where = choose_device(device)
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or "TORCHELASTIC_RUN_ID" not in os.environ:
        yield DistributedContext(where)
        return
    if where.type != "cpu":
        where = _own_gpu(where, int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(where)
    if not distributed.is_initialized():
        # It stays up for later calls, because torchrun's store cannot start a group twice.
        distributed.init_process_group(_backend(where), timeout=_PATIENCE)
        atexit.register(_leave)
    hosts = distributed.new_group(backend="gloo", timeout=_PATIENCE)
    context = DistributedContext(where, distributed.get_rank(), distributed.get_world_size(), hosts)
    with nullcontext() if context.is_main else errors_only():
        yield context


def _backend(device: torch.device) -> str:
    # Windows has no NCCL.
    return "nccl" if device.type == "cuda" and distributed.is_nccl_available() else "gloo"


def _own_gpu(asked: torch.device, local_rank: int) -> torch.device:
    if asked.type != "cuda" or asked.index:
        raise DiffosegError(
            f"processes under torchrun cannot share the device {asked}.",
            "Give --device cpu, or leave it out and choose GPUs with CUDA_VISIBLE_DEVICES.",
        )
    if local_rank >= (count := torch.cuda.device_count()):
        raise DiffosegError(
            f"torchrun started more processes on this machine than its {count} GPU(s).",
            "Lower --nproc-per-node, or give --device cpu.",
        )
    return torch.device("cuda", local_rank)


def _leave() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()
