"""Checks an installed diffoseg against its source folder, which is the one argument."""

import sys
from pathlib import Path

import torch

import diffoseg

source, package = Path(sys.argv[1]), Path(diffoseg.__file__).resolve().parent
assert package.is_relative_to(Path(sys.prefix).resolve()), f"{package} is not the installed copy"

for folder, installed in {"diffoseg": ".", "configs": "presets", "bundles": "bundles"}.items():
    for file in (source / folder).rglob("*"):
        twin = package / installed / file.relative_to(source / folder)
        assert file.is_dir() or twin.is_file(), f"{file} was not installed. List it in setup.cfg."

model = diffoseg.load("lidc")
assert model.path.is_relative_to(package), model.path
rows, columns = torch.meshgrid(torch.arange(-64, 64.0), torch.arange(-64, 64.0), indexing="ij")
nodule = 255 * torch.sigmoid(8 - torch.hypot(rows, columns))
masks = model.sample(nodule[None, None], num_samples=8, rater=model.raters[-1])
assert masks.shape == (1, 8, 128, 128)
assert masks[..., 64, 64].any() and not masks[..., 0, 0].any(), "it missed a plain nodule"
print(f"{model} outlines a nodule.")
(scored,) = diffoseg.reports([("No effusion.", "Effusion.")])["scores"]
assert scored["false_finding"] == 1, "it needs an extra, or a file, to score reports"
