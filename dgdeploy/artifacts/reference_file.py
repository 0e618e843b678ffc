"""The reference file: an `.npz` of `keys` and `logits`, which may be larger than memory."""

import os
import struct
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.lib import format as npy

from dgdeploy.array_types import FloatArray, HashArray
from dgdeploy.data.index import find_hash_indices

_HASHES_MEMBER = "keys.npy"
_LOGITS_MEMBER = "logits.npy"
_LOGITS_DTYPE = "<f4"
# A ZIP local file header has 30 bytes. The last 4 are the lengths of the name and the extra field.
_ZIP_LOCAL_HEADER = struct.Struct("<26xHH")


def write_reference(
    path: Path, file_hashes: HashArray, class_count: int, logit_batches: Iterable[FloatArray]
) -> None:
    """Write a reference file, holding only one batch of logits in memory.

    Args:
        path: The output file.
        file_hashes: The content hash of each image.
        class_count: The number of logits per image.
        logit_batches: The logits, in the order of `file_hashes`.
    """
    shape = (len(file_hashes), class_count)
    header = {"descr": _LOGITS_DTYPE, "fortran_order": False, "shape": shape}
    with zipfile.ZipFile(path, "w") as archive:
        with archive.open(_HASHES_MEMBER, "w") as member:
            npy.write_array(member, file_hashes)
        with archive.open(_LOGITS_MEMBER, "w", force_zip64=True) as member:
            npy.write_array_header_1_0(member, header)
            for logits in logit_batches:
                member.write(logits.astype(_LOGITS_DTYPE).tobytes())


def read_reference(path: Path, file_hashes: HashArray) -> FloatArray:
    """Return the logits of the images with `file_hashes`.

    If `file_hashes` equals the stored array, the result is memory-mapped and not copied.

    Raises:
        ValueError: If a checksum, the dtype or the shape is wrong.
    """
    with path.open("rb") as file, zipfile.ZipFile(file) as archive:
        if damaged_member := archive.testzip():
            raise ValueError(f"{damaged_member} has the wrong checksum")
        with archive.open(_HASHES_MEMBER) as member:
            stored_hashes = npy.read_array(member, allow_pickle=False)
        _seek_member_data(file, archive.getinfo(_LOGITS_MEMBER))
        npy.read_magic(file)
        shape, is_fortran_order, dtype = npy.read_array_header_1_0(file)
        if dtype != _LOGITS_DTYPE or is_fortran_order or shape[:-1] != stored_hashes.shape:
            raise ValueError(
                f"{_LOGITS_MEMBER} must have a float32 row in C order for each of "
                f"{stored_hashes.size} hashes, got {dtype} with shape {shape}"
            )
        logits = np.asarray(np.memmap(file, _LOGITS_DTYPE, "r", file.tell(), shape))
    if np.array_equal(stored_hashes, file_hashes):
        return logits
    return logits[find_hash_indices(file_hashes, stored_hashes.tolist())]


def load_reference(path: Path) -> tuple[HashArray, FloatArray]:
    """Return all file hashes and logits of a reference file that fits in memory."""
    with np.load(path, allow_pickle=False) as arrays:
        return arrays["keys"], arrays["logits"]


def _seek_member_data(file: BinaryIO, member: zipfile.ZipInfo) -> None:
    file.seek(member.header_offset)
    name_length, extra_length = _ZIP_LOCAL_HEADER.unpack(file.read(_ZIP_LOCAL_HEADER.size))
    file.seek(name_length + extra_length, os.SEEK_CUR)
