"""Images that are encoded once and sampled together, though each is asked for by itself."""

from collections.abc import Callable, Hashable, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from diffoseg.inferers.windows import WindowCache


class SharedBatch:
    """(C, *S) inputs of one shape. The network must not change while it is in use.

    Attributes:
        identities: What tells each image's random draws from those of the others.
    """

    def __init__(self, inputs: Sequence[Tensor], identities: Sequence[tuple[object, ...]]) -> None:
        self._inputs, self.identities, self.cache = inputs, identities, WindowCache()
        self._drawn: dict[Hashable, np.ndarray] = {}

    @cached_property
    def inputs(self) -> Tensor:
        return self._inputs[0][None] if len(self._inputs) == 1 else torch.stack(list(self._inputs))

    def masks(self, index: int, request: Hashable, draw: Callable[[], Tensor]) -> Tensor:
        """One image's masks. The first image to make a `request` has it drawn for all."""
        if len(self._inputs) == 1:
            return draw()[0]
        if request not in self._drawn:
            self._drawn[request] = draw().numpy(force=True)
        return torch.from_numpy(self._drawn[request][index].copy())
