"""The consensus target as augmentation, for any network."""

from collections.abc import Hashable, Mapping
from typing import Any

import torch
from monai.config import KeysCollection
from monai.data import MetaTensor
from monai.transforms import MapTransform, Randomizable
from torch import Tensor

from diffoseg.consensus.target import checked_classes, draw_mask, draw_soft_targets
from diffoseg.consensus.weights import DEFAULT_ALPHA, DEFAULT_LAW, Law, check_law
from diffoseg.utils.errors import DiffosegError
from diffoseg.utils.labels import MISSING
from diffoseg.utils.rng import seeded


class RandConsensusd(Randomizable, MapTransform):
    """Add one mask (1, *S) that the panel might have drawn, from the raters' masks (M, *S).

    Args:
        keys: The key of the stacked masks, or several keys whose masks together are the panel.
            A mask that holds -1 is a rater who did not read the case, and gets no weight.
        label_key: Where the result goes.
        law: How the raters are weighted: "subset", "single", "full" or "dirichlet".
        alpha: The concentration of the Dirichlet law.
        num_classes: Counting the background. Needed only for `soft` with more than two.
        soft: Give the class probabilities (K, *S), and not a mask drawn from them.

    Example:
        >>> import torch
        >>> from diffoseg.transforms import RandConsensusd
        >>> raters = torch.tensor([[[1, 1, 0]], [[1, 0, 0]]])
        >>> RandConsensusd(law="full", soft=True)({"raters": raters})["label"][1]
        tensor([[1.0000, 0.5000, 0.0000]])
    """

    def __init__(
        self,
        keys: KeysCollection = "raters",
        *,
        label_key: str = "label",
        law: Law = DEFAULT_LAW,
        alpha: float = DEFAULT_ALPHA,
        num_classes: int | None = None,
        soft: bool = False,
        allow_missing_keys: bool = False,
    ) -> None:
        MapTransform.__init__(self, keys, allow_missing_keys)
        check_law(law, alpha)
        self.label_key, self.law, self.alpha, self.soft = label_key, law, alpha, soft
        # A soft target's channels must not vary with the classes that one case happens to hold.
        self.num_classes = num_classes or (2 if soft else None)

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        item = dict(data)
        sources = [item[key] for key in self.key_iterator(item)]
        if not sources:
            return item
        masks = torch.cat([torch.as_tensor(source).as_subclass(Tensor) for source in sources])
        if masks.ndim not in (3, 4):
            raise DiffosegError(
                f"the masks have the shape {tuple(masks.shape)}.",
                "Stack them as (raters, *spatial).",
            )
        # Any -1 counts, because padding and rotation put zeros around a missing rater's mask.
        masks = masks[~(masks.long() == MISSING).flatten(1).any(1)].unsqueeze(0)
        if masks.shape[1] == 0:
            raise DiffosegError("no rater read this case.", "Leave it out of the data set.")
        generator = seeded(int(self.R.randint(2**31 - 1)))
        num_classes = self.num_classes or max(int(masks.max()) + 1, 2)
        present = masks.new_ones(masks.shape[:2], dtype=torch.bool)
        target, _ = draw_soft_targets(
            checked_classes(masks, num_classes),
            present,
            num_classes=num_classes,
            law=self.law,
            alpha=self.alpha,
            generator=generator,
        )
        label = target[0] if self.soft else draw_mask(target, generator=generator)
        if isinstance(sources[0], MetaTensor):
            label = MetaTensor(label).copy_meta_from(sources[0])
        item[self.label_key] = label
        return item
