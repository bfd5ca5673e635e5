"""`diffoseg prepare`: any layout as a folder of NIfTI files per case."""

from pathlib import Path

from diffoseg.data.opening import open_data
from diffoseg.data.options import DataOptions, data_options
from diffoseg.data.prepared import PreparedFolder
from diffoseg.data.validation.survey import Survey
from diffoseg.utils.console import log, progress
from diffoseg.utils.files import StrPath
from diffoseg.utils.problems import collect, raise_all
from diffoseg.utils.settings import Overrides


def prepare(
    data: StrPath, *, out: StrPath, force: bool = False, overrides: Overrides | None = None
) -> Path:
    """Write `out/<case>/image.nii.gz` beside a `<rater>.nii.gz` each, and return `out`.

    The same call again writes only the cases that are missing, so it resumes after an
    interruption or a repair. It refuses if a case that is written has changed since.

    Raises:
        DiffosegError: Listing what could not be read, after the rest is written.

    Example:
        >>> two = {"data.raters": "tight,halo"}
        >>> out = diffoseg.prepare("diffoseg-demo/phantoms", out="prepared", overrides=two)
        >>> diffoseg.data.MultiRaterDataset(out).raters
        ('tight', 'halo')
    """
    options = data_options(overrides)
    with PreparedFolder(data, out, options, force=force) as prepared:
        dataset = open_data(data, options, journal=prepared)
        # Writing a guess at the splits would hide the fault from later checks.
        if dataset.has_split_problems:
            raise_all(dataset.problems)
        problems = list(dataset.problems)
        # The copy has no segment names, so it could not show that they clash.
        if not prepared.has_scans:
            Survey(dataset).raise_if_cases_clash()
        for entry in progress(prepared.begin(dataset), "Preparing"):
            with collect(problems):
                prepared.write(entry.load(), entry.details)
        prepared.finish(problems)
        written = sum(bool(prepared.case_folder(entry.id)) for entry in dataset.entries)
    log.info(f"{written} of {len(dataset.entries)} cases are in {prepared.folder}.")
    raise_all(problems)
    if prepared.has_scans:
        copy = open_data(prepared.folder, DataOptions(allow_duplicates=options.allow_duplicates))
        Survey(copy).raise_if_cases_clash()
    return prepared.folder
