"""Conversion between an index and the JSON Lines records that runs and bundles store."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec
import numpy as np

from dgdeploy.data.index import DatasetIndex, Sample


class SampleRecord(msgspec.Struct, gc=False, omit_defaults=True):
    """One image. Hashes are in hexadecimal."""

    path: str
    label: str
    domain: str
    file_hash: str = msgspec.field(name="key")
    group: str
    context: str | None = None
    role: str = ""
    """In a run: the image's role in the split, one of `ROLES`."""
    packed_hash: str | None = msgspec.field(name="packed_key", default=None)
    """In a bundle: the hash of the PNG that holds the image at the model's size."""


def to_records(index: DatasetIndex) -> Iterator[SampleRecord]:
    """Yield one record per image of a labelled index, in order."""
    for sample_index, path in enumerate(index.paths):
        yield SampleRecord(
            path,
            index.classes[index.label[sample_index]],
            index.domains[index.domain[sample_index]],
            f"{index.file_hash[sample_index]:016x}",
            f"{index.group[sample_index]:016x}",
            index.contexts[index.context[sample_index]],
        )


def from_records(root: Path, records: Iterable[SampleRecord]) -> DatasetIndex:
    """Build an index from `records`, consuming them one at a time."""
    samples = []
    file_hashes = []
    groups = []
    for record in records:
        samples.append(Sample(record.path, record.label, record.domain, record.context))
        file_hashes.append(int(record.file_hash, 16))
        groups.append(int(record.group, 16))
    return DatasetIndex.from_samples(
        root, samples, np.array(file_hashes, np.uint64), np.array(groups, np.uint64)
    )
