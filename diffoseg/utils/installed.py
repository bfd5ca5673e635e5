"""The presets and bundles that are installed with the package."""

from pathlib import Path

BUNDLE_PREFIX = "diffoseg_"


def _folder(in_wheel: str, in_checkout: str) -> Path:
    package = Path(__file__).resolve().parents[1]
    return package / in_wheel if (package / in_wheel).is_dir() else package.parent / in_checkout


def preset_files() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_folder("presets", "configs").glob("*.yaml"))}


def shipped_bundles() -> dict[str, Path]:
    """Each bundle's folder, by its short name."""
    folders = sorted(_folder("bundles", "bundles").glob(f"{BUNDLE_PREFIX}*"))
    return {folder.name.removeprefix(BUNDLE_PREFIX): folder for folder in folders}
