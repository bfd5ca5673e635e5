"""`diffoseg prepare`: any layout as a folder of NIfTI files per case."""

from pathlib import Path

from diffoseg.data.cohort import open_data
from diffoseg.data.options import data_options
from diffoseg.data.prepared import PreparedFolder, write_case
from diffoseg.utils.console import log, progress
from diffoseg.utils.files import StrPath
from diffoseg.utils.problems import collect, raise_all
from diffoseg.utils.settings import Overrides


def prepare(
    data: StrPath, *, out: StrPath, force: bool = False, overrides: Overrides | None = None
) -> Path:
    """Write `out/<case>/image.nii.gz` beside a `<rater>.nii.gz` each, and return `out`.

    The same call again writes only the cases that are missing, so it resumes after an
    interruption or a repair.

    Raises:
        DiffosegError: Listing what could not be read, after the rest is written.
    """
    options = data_options(overrides)
    output = PreparedFolder(data, out, options, force=force)
    folder = output.folder
    cohort = open_data(data, options, journal=output)
    if (
        cohort.has_split_problems
    ):  # Writing a guess at the splits would hide the fault from later checks.
        raise_all(cohort.problems)
    problems = list(cohort.problems)
    pending = output.begin(cohort)
    for entry in progress(pending, "Preparing"):
        with collect(problems):
            write_case(folder / entry.id, entry.load(), cohort.details.get(entry.id))
    output.finish()
    written = sum((folder / entry.id).is_dir() for entry in cohort.entries)
    log.info(f"{written} of {len(cohort.entries)} cases are in {folder}.")
    raise_all(problems)
    return folder
