"""Factories for small input files with known contents."""

import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import nibabel as nib
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk  # noqa: N813
from PIL import Image
from pydicom import Dataset, FileMetaDataset, uid
from scipy.spatial.transform import Rotation

from clms_monai.io import Case, read_image, write_mask

PUBLIC_DATA_DIRECTORY = Path(__file__).parents[3] / "shared" / "data"
needs_public_data = pytest.mark.skipif(not PUBLIC_DATA_DIRECTORY.is_dir(), reason="needs the public test files")

LPS_TO_RAS_AFFINE = np.diag([-1.0, -1.0, 1.0, 1.0])
AXIAL = (1, 0, 0, 0, 1, 0)
AXIS_ALIGNED_AFFINE = np.diag([0.5, 0.75, 3.0, 1.0])
OBLIQUE_AFFINE = nib.affines.from_matvec(
    Rotation.from_rotvec([0.2, -0.1, 0.3]).as_matrix() @ AXIS_ALIGNED_AFFINE[:3, :3], [10, -20, 30]
)


@contextmanager
def limit_file_size(byte_count):
    """Make every write beyond `byte_count` bytes of a file fail with EFBIG."""
    resource = pytest.importorskip("resource")
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, original_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)


def create_noise(shape=(12, 10, 8), seed=0):
    """Return random voxels, which reveal any flip, transposition or reordering."""
    return np.random.default_rng(seed).integers(0, 1000, shape).astype(np.int16)


def create_box_mask(shape=(12, 10, 8)):
    mask = np.zeros(shape, np.uint8)
    mask[1:4, 5:9, 1:3] = 1
    return mask


def create_parent_directory(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def write_nifti_file(path, array=None, affine=AXIS_ALIGNED_AFFINE):
    nib.save(nib.Nifti1Image(create_noise() if array is None else array, affine), create_parent_directory(path))
    return path


def write_itk_file(path, array, affine=AXIS_ALIGNED_AFFINE, fields=None, compress=False):
    """Write NRRD or MetaImage. A fourth axis of `array` becomes the layers."""
    image = sitk.GetImageFromArray(array.transpose(2, 1, 0, *range(3, array.ndim)), isVector=array.ndim == 4)
    affine = LPS_TO_RAS_AFFINE @ affine
    spacing = np.linalg.norm(affine[:3, :3], axis=0)
    image.SetSpacing(spacing.tolist())
    image.SetOrigin(affine[:3, 3].tolist())
    image.SetDirection((affine[:3, :3] / spacing).ravel().tolist())
    for key, value in (fields or {}).items():
        image.SetMetaData(key, str(value))
    sitk.WriteImage(image, str(create_parent_directory(path)), compress)
    return path


def write_image_2d(path, array, **options):
    """`array` is (height, width[, channels]), in display order."""
    Image.fromarray(array).save(create_parent_directory(path), **options)
    return path


def reorient_array(array, affine, orientation):
    """Return the array and affine of the same image in another axis order."""
    image = nib.Nifti1Image(array, affine).as_reoriented(np.array(orientation))
    return np.asarray(image.dataobj), image.affine


def create_dicom_dataset(pixels, **attributes):
    """`pixels` is (rows, columns) or (frames, rows, columns). An attribute that is None is omitted."""
    dataset = Dataset()
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    dataset.set_pixel_data(
        np.ascontiguousarray(pixels), attributes.get("PhotometricInterpretation", "MONOCHROME2"), pixels.itemsize * 8
    )
    defaults = {
        "SOPClassUID": uid.MRImageStorage,
        "Modality": "MR",
        "PatientName": "Winterbottom^Jane",
        "PatientBirthDate": "19500131",
        "PatientID": "1",
        "StudyInstanceUID": uid.generate_uid(entropy_srcs=[str(attributes.get("PatientID"))]),
        "SeriesInstanceUID": uid.generate_uid(),
        "FrameOfReferenceUID": "1.2.3",
        "SeriesNumber": 1,
        "SeriesDescription": "t2 tra",
    }
    for keyword, value in (defaults | attributes).items():
        if value is not None:
            setattr(dataset, keyword, value)
    return dataset


def write_dicom_file(dataset, path):
    dataset.save_as(create_parent_directory(path), enforce_file_format=True)
    return path


def format_decimals(numbers):
    return [f"{number:.6f}" for number in numbers]


def write_dicom_series(
    directory,
    array=None,
    affine=LPS_TO_RAS_AFFINE @ AXIS_ALIGNED_AFFINE,
    *,
    z_positions=None,
    prefix="IM",
    compress=None,
    **attributes,
):
    """Write classic slices with shuffled names and instance numbers. `z_positions` overrides their positions."""
    array = create_noise((12, 10, 4 if z_positions is None else len(z_positions))) if array is None else array
    affine = LPS_TO_RAS_AFFINE @ affine
    spacing = np.linalg.norm(affine[:3, :2], axis=0)
    shared = {
        "SeriesInstanceUID": uid.generate_uid(),
        "ImageOrientationPatient": format_decimals((affine[:3, :2] / spacing).T.ravel()),
        "PixelSpacing": format_decimals(spacing[::-1]),
        "SliceThickness": 7,
    }
    for index, number in enumerate(np.random.default_rng(1).permutation(array.shape[2])):
        position = (affine @ [0, 0, index, 1])[:3] if z_positions is None else (0, 0, z_positions[index])
        per_slice = {"ImagePositionPatient": format_decimals(position), "InstanceNumber": int(number)}
        dataset = create_dicom_dataset(array[..., index].T, **(shared | per_slice | attributes))
        if compress:
            dataset.compress(compress)
        write_dicom_file(dataset, directory / f"{prefix}{number}")
    return directory


def create_dicom_sequence(**attributes):
    dataset = Dataset()
    dataset.update(attributes)
    return [dataset]


def write_enhanced_dicom(path, array, z_positions):
    """Write one multi-frame file. Frame n is at `z_positions[n]`, and has the slope n + 1."""
    frames = [
        create_dicom_sequence(
            PlanePositionSequence=create_dicom_sequence(ImagePositionPatient=[0, 0, z_position]),
            PixelMeasuresSequence=create_dicom_sequence(PixelSpacing=[0.75, 0.5]),
            PixelValueTransformationSequence=create_dicom_sequence(RescaleSlope=index + 1, RescaleIntercept=0),
        )[0]
        for index, z_position in enumerate(z_positions)
    ]
    dataset = create_dicom_dataset(
        array.T,
        SOPClassUID=uid.EnhancedMRImageStorage,
        SharedFunctionalGroupsSequence=create_dicom_sequence(
            PlaneOrientationSequence=create_dicom_sequence(ImageOrientationPatient=list(AXIAL))
        ),
        PerFrameFunctionalGroupsSequence=frames,
    )
    return write_dicom_file(dataset, path)


def write_case_mask(mask, image, output_directory, format=None, classes=("organ",)):
    case = Case("case", (Path(image.meta["filename_or_obj"]),))
    return write_mask(mask, like=image, folder=output_directory, case=case, classes=classes, format=format)


def assert_same_in_world(image, array, affine, tolerance=0.02):
    """Assert that `image` and `array` agree at every world position, without using the package's geometry."""
    values = np.asarray(image[0])
    assert values.size == array.size
    world = nib.affines.apply_affine(np.asarray(image.affine), np.indices(values.shape).reshape(3, -1).T)
    indices = nib.affines.apply_affine(np.linalg.inv(affine), world).round().astype(int)
    assert indices.min() == 0
    np.testing.assert_allclose(nib.affines.apply_affine(affine, indices), world, rtol=0, atol=tolerance)
    np.testing.assert_allclose(values.ravel(), array[tuple(indices.T)], rtol=1e-5, atol=1e-3)


def convert_to_lossless_jpeg(path):
    """Transcode `path` in place with GDCM, since pydicom cannot encode lossless JPEG."""
    import gdcm

    reader = gdcm.ImageReader()
    reader.SetFileName(str(path))
    assert reader.Read()
    transcoder = gdcm.ImageChangeTransferSyntax()
    transcoder.SetTransferSyntax(gdcm.TransferSyntax(gdcm.TransferSyntax.JPEGLosslessProcess14_1))
    transcoder.SetInput(reader.GetImage())
    assert transcoder.Change()
    original = pydicom.dcmread(path)
    compressed_path = path.with_name(".compressed")
    writer = gdcm.ImageWriter()
    writer.SetFileName(str(compressed_path))
    writer.SetFile(reader.GetFile())
    writer.SetImage(transcoder.GetOutput())
    assert writer.Write()
    original["PixelData"] = pydicom.dcmread(compressed_path)["PixelData"]
    original.file_meta.TransferSyntaxUID = uid.JPEGLosslessSV1
    compressed_path.unlink()
    return write_dicom_file(original, path)


def read_with_dcmqi(path):
    """Return the first segment of a SEG as dcmqi reads it."""
    program = Path(sys.executable).with_name("segimage2itkimage")
    subprocess.run([program, "--inputDICOM", path, "--outputDirectory", path.parent], check=True, capture_output=True)
    return read_image(path.parent / "1.nrrd")
