"""Dataset indices without image files."""

from pathlib import Path

import numpy as np

from dgdeploy.data.index import DatasetIndex, Sample


def make_index(label, domain, group=None):
    samples = [
        Sample(f"{number}.png", f"c{class_code}", str(domain_code))
        for number, (class_code, domain_code) in enumerate(zip(label, domain, strict=True))
    ]
    file_hash = np.arange(len(samples), dtype=np.uint64)
    return DatasetIndex.from_samples(
        Path(), samples, file_hash, file_hash if group is None else np.array(group, np.uint64)
    )
