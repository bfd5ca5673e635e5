"""Small files in each format, written with the formats' own libraries and not with diffoseg."""

import locale

import h5py
import nibabel as nib
import numpy as np
import SimpleITK as sitk
from PIL import Image

from diffoseg.data.opening import open_data
from diffoseg.data.options import DataOptions
from diffoseg.data.validation.survey import Survey


def load_one(path, **options):
    (entry,) = open_data(path, DataOptions(**options)).entries
    return entry.load()


def problems_of(path, **options):
    return [str(problem) for problem in Survey(open_data(path, DataOptions(**options))).problems]


def noise(shape, seed=0):
    return np.random.default_rng(seed).integers(0, 200, shape).astype(np.uint8)


def blob(shape, label=1):
    """An off-centre box with a corner missing, so that no flip or swap leaves it unchanged."""
    mask = np.zeros(shape, np.uint8)
    box = tuple(slice(1, max(2, side * 2 // 3)) for side in shape)
    mask[box] = label
    mask[(1,) * len(shape)] = 0
    return mask


def itk_image(array, spacing=None, origin=None, direction=None):
    image = sitk.GetImageFromArray(array, isVector=False)
    image.SetSpacing(spacing or (0.7, 0.8, 2.5)[: array.ndim])
    image.SetOrigin(origin or (-11.0, 23.0, 5.0)[: array.ndim])
    if direction is not None:
        image.SetDirection(np.ravel(direction).tolist())
    return image


def save(path, content):
    """Save an ITK image or a ([slice,] row, column) array in the format that `path` names."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix in (".png", ".jpg"):
        Image.fromarray(content).save(path)
    else:
        sitk.WriteImage(content if isinstance(content, sitk.Image) else itk_image(content), path)
    return path


def save_nifti(path, array, affine=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(nib.Nifti1Image(array, np.eye(4) if affine is None else affine), path)
    return path


def save_case(folder, shape=(12, 14), suffix=".nii.gz", raters=("alice", "bob"), seed=0):
    save(folder / f"image{suffix}", noise(shape, seed))
    for rater in raters:
        save(folder / f"{rater}{suffix}", blob(shape))
    return folder


def save_cases(root, count, **settings):
    for index in range(count):
        save_case(root / f"case{index:02d}", seed=index, **settings)
    return root


def save_dicom(folder, image, series="1.2.3.4", patient="P1", suffix=".dcm"):
    """A series whose file names and InstanceNumbers are shuffled. Returns files by position."""
    folder.mkdir(parents=True, exist_ok=True)
    direction = np.reshape(image.GetDirection(), (3, 3))
    writer = sitk.ImageFileWriter()
    writer.KeepOriginalImageUIDOn()
    writer.SetImageIO("GDCMImageIO")
    files, language = [], locale.setlocale(locale.LC_ALL)
    for index, number in enumerate(np.random.default_rng(1).permutation(image.GetDepth())):
        plane = sitk.GetImageFromArray(sitk.GetArrayFromImage(image)[index].astype(np.int16))
        plane.SetSpacing(image.GetSpacing()[:2])
        position = image.TransformIndexToPhysicalPoint((0, 0, index))
        tags = {
            "0008|0060": "CT",
            "0008|0018": f"{series}.{index + 1}",
            "0010|0020": patient,
            "0018|0050": f"{image.GetSpacing()[2]:.4f}",
            "0020|000d": "1.2.3",
            "0020|000e": series,
            "0020|0011": series.rpartition(".")[2],
            "0020|0013": str(number),
            "0020|0032": "\\".join(f"{value:.6f}" for value in position),
            "0020|0037": "\\".join(f"{value:.8f}" for value in direction.T[:2].ravel()),
        }
        for tag, value in tags.items():
            plane.SetMetaData(tag, value)
        files.append(folder / f"s{series[-1]}n{number}{suffix}")
        writer.SetFileName(str(files[-1]))
        writer.Execute(plane)
    locale.setlocale(locale.LC_ALL, language)  # The DICOM writer leaves it at "C".
    return files


def save_npc(path, shape=(3, 10, 12), seed=0, spacing=(0.5, 0.6, 3.0)):
    arrays = {
        key: noise(shape, 10 * seed + n).astype("f4") for n, key in enumerate(("t1", "t1c", "t2"))
    }
    arrays |= {f"label_a{n}": np.roll(blob(shape), n - 1, -1) for n in range(1, 5)}
    save_hdf5(path, {**arrays, "voxel_spacing": spacing})
    return arrays


def save_hdf5(path, arrays):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        for key, array in arrays.items():
            file[key] = array
    return path


def square(top, left, side):
    """The outline, as (row, column) points, just outside a square of `side` pixels."""
    low, high = -1, side
    ring = [(low, c) for c in range(low, high)] + [(r, high) for r in range(low, high)]
    ring += [(high, c) for c in range(high, low, -1)] + [(r, low) for r in range(high, low, -1)]
    return [(top + row, left + column) for row, column in ring]


def roi(points, z, uid="", inclusion="TRUE"):
    edges = "".join(
        f"<edgeMap><xCoord>{c}</xCoord><yCoord>{r}</yCoord></edgeMap>" for r, c in points
    )
    return (
        f"<roi><imageZposition>{z} </imageZposition><imageSOP_UID>{uid}</imageSOP_UID>"
        f"<inclusion>{inclusion}</inclusion>{edges}</roi>\n"
    )


def reading_xml(series, sessions, root="LidcReadMessage"):
    """`sessions` lists each session's nodules, and each nodule is its joined `roi` text."""
    body = "".join(
        "<readingSession>\n"
        + "".join(
            f"<unblindedReadNodule><noduleID>N{index}</noduleID><characteristics><malignancy>"
            f"{session + 1}</malignancy><margin/></characteristics>\n{rois}</unblindedReadNodule>\n"
            for index, rois in enumerate(nodules)
        )
        + "</readingSession>\n"
        for session, nodules in enumerate(sessions)
    )
    return (
        f'<?xml version="1.0" encoding="UTF-8"?>\n<{root} xmlns="http://www.nih.gov">\n'
        f"<ResponseHeader><SeriesInstanceUid>{series}</SeriesInstanceUid></ResponseHeader>\n"
        f"{body}</{root}>\n"
    )


def save_lidc_scan(root, number=1, sessions=None, patient=None):
    """Eight slices at z = 5, 7.5, ..., by default with one nodule that two of three outline."""
    series, patient = f"1.2.3.{number}", patient or f"LIDC-IDRI-{number:04d}"
    folder = root / patient / series
    files = save_dicom(folder, itk_image(noise((8, 40, 40), number)), series, patient)
    sessions = sessions or [[roi(square(10, 20, 4), 12.5)], [], [roi(square(10, 20, 6), 12.5)]]
    (folder / "001.xml").write_text(reading_xml(series, sessions))
    return files
