"""The work of sampling, counted in operations. That needs no GPU, and no clock."""

from collections import Counter

import numpy as np
import pytest
import torch
from scipy import ndimage
from torch.utils._python_dispatch import TorchDispatchMode

import diffoseg
from diffoseg.batches import batched, each_image
from diffoseg.diffusion.process import step_back
from diffoseg.inferers.tiling import regions_around, standard_size
from diffoseg.inferers.windows import EncodedImages
from diffoseg.networks.fast import network as fast
from diffoseg.networks.layers import ConvNormReLU, halve
from diffoseg.utils.boxes import box_shape, intersection

WAITS = ("_local_scalar_dense", "nonzero", "equal", "is_nonzero", "item")


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.counts[function.overloadpacket.__name__] += not function.is_view
        return function(*args, **(kwargs or {}))


@pytest.fixture(scope="module")
def lidc():
    return diffoseg.load("lidc", device="cpu")


@pytest.fixture(scope="module")
def crops():
    random, distance = np.random.default_rng(0), np.hypot(*(np.indices((128, 128)) - 63.5))
    radii = random.uniform(2, 16, (64, 1, 1, 1))
    return (30 + 150 * (distance < radii) + random.normal(0, 5, (64, 1, 128, 128))).clip(0, 255)


def test_a_batch_takes_few_operations_for_each_image(lidc, crops):
    with Operations() as seen:
        lidc.sample(crops)
    assert seen.counts.total() <= 20 * len(crops)
    assert sum(seen.counts[name] for name in WAITS) <= 4


def test_the_chain_never_waits_for_the_device(lidc, crops, monkeypatch):
    plain, seen = fast.reverse_chain, Operations()

    def counted(*arguments):
        with seen:
            return plain(*arguments)

    monkeypatch.setattr(fast, "reverse_chain", counted)
    lidc.sample(crops[:4])
    assert seen.counts["conv2d"]
    assert not any(seen.counts[name] for name in WAITS)


def test_masks_do_not_depend_on_the_batch(lidc, crops):
    for draw in (lidc.sample, lambda images: lidc.segment(images, "rank3")):
        assert torch.equal(draw(crops[:12]), torch.cat([draw(crop[None]) for crop in crops[:12]]))


def test_given_masks_are_batched_too(lidc, crops):
    given, options = crops[:3, 0] > 100, {"rater": "rank1", "given_by": "rank3"}
    alone = [lidc.sample(crops[[n]], given=given[[n]], **options) for n in range(3)]
    assert torch.equal(lidc.sample(crops[:3], given=given, **options), torch.cat(alone))


def test_a_step_of_the_chain_compiles_as_one_graph(lidc):
    network = lidc.network

    def draw(image, quantiles, noisy):
        denoise = network.denoiser(network.encode(image), None, quantiles)
        return step_back(noisy, denoise(noisy, torch.full((4,), 0.1)), noisy[:, 0], a=0.1, b=0.8)

    torch.manual_seed(0)
    inputs = torch.randn(1, 2, 16, 16), torch.rand(1, 4), torch.rand(4, 2, 16, 16)
    with torch.no_grad():
        compiled = torch.compile(draw, fullgraph=True, backend="eager")
        assert torch.equal(compiled(*inputs), draw(*inputs))


@pytest.mark.parametrize("dims", [2, 3])
def test_the_shortcuts_of_sampling_give_what_the_layers_give(dims):
    torch.manual_seed(0)
    layer, maps = ConvNormReLU(dims, 3, 5, stride=2), torch.randn(2, 3, *(8, 11, 6)[:dims])
    for values in layer[1].state_dict().values():
        values.copy_(torch.rand(values.shape) + 0.5)
    expected = layer.eval()(maps), halve(maps)
    with torch.inference_mode():
        torch.testing.assert_close((layer(maps), halve(maps)), expected)


@pytest.mark.parametrize(("gap", "count"), [(20, 1), (150, 2)])
def test_lesions_that_no_patch_could_hold_together_are_drawn_apart(lidc, monkeypatch, gap, count):
    marked = torch.zeros(1, 256, 256, dtype=torch.bool)
    marked[0, 40:50, 40:50] = marked[0, 40 + gap : 50 + gap, 40 + gap : 50 + gap] = True
    monkeypatch.setattr(lidc.network, "candidates", lambda features: marked)
    encoded = EncodedImages(lidc.network, torch.zeros(1, 2, 256, 256), (48, 48), centred=False)
    with torch.inference_mode():
        boxes = [window.box for windows, _ in encoded.windows() for window in windows]
    assert len(boxes) == count
    assert sum(marked[0][box].sum() for box in boxes) == marked.sum()
    assert max(max(box_shape(box)) for box in boxes) <= 48


def test_an_image_is_encoded_once_for_all_raters(lidc, crops):
    encoded = []
    with lidc.network.encoder.register_forward_hook(lambda *call: encoded.append(len(call[2]))):
        (batch,) = batched(map(lidc.prepare, each_image(crops[:3], None)), most_pixels=2**20)
        assert len(lidc.presence(batch)) == 3
        lidc.sample_batch(batch, num_samples=4)
        for rater in lidc.raters:
            lidc.segment_batch(batch, rater=rater)
    assert encoded == [3] * 8  # Once for each view.


@pytest.mark.parametrize("shape", [(256, 320), (64, 96, 96)])
def test_regions_hold_each_candidate_once_with_a_margin(shape):
    candidates = np.random.default_rng(0).random(shape) < 25 / np.prod(shape)
    regions, owners = regions_around(candidates, 8), np.zeros(shape, int)
    for region in regions:
        owners[region.box] += region.own
    assert len(regions) > 5
    assert owners.max() == 1
    assert owners[ndimage.maximum_filter(candidates, 9)].all()
    assert owners.mean() < 0.3


def test_a_standard_window_holds_its_box_and_stays_in_the_image():
    for start in range(0, 100, 2):
        for stop in range(start + 2, 105, 2):
            box = (slice(start, stop), slice(4, 10))
            grown = standard_size(box, (104, 16))
            assert intersection(grown, box) == box
            assert intersection(grown, (slice(0, 104), slice(0, 16))) == grown
            assert grown[0].start % 2 == grown[0].stop % 2 == 0


def test_a_dark_image_gets_no_bright_edge_unless_training_gave_it_one(lidc):
    images = -torch.ones(1, 2, 67, 21)
    inputs = EncodedImages(lidc.network, images, (56, 56), centred=False)._padded(images)
    assert inputs.shape[2:] == (72, 24)
    assert (inputs[..., :21] == -1).all()
    assert not inputs[..., 21:].any()
