"""The bit depth of a dataset's 16-bit images."""

import numpy as np
from numpy.typing import NDArray

from dgdeploy.config.schema import DataConfig
from dgdeploy.data.index import DEFAULT_DOMAIN, DatasetIndex, group_indices_by
from dgdeploy.data.issues import IssueCollector
from dgdeploy.data.split import TRAIN, Split
from dgdeploy.errors import DgdeployError
from dgdeploy.runtime.high_bit_depth import MAX_AMBIGUOUS_BIT_DEPTH
from dgdeploy.runtime.pixels import PreprocessConfig, discard_unconfirmed_depth

_MIN_UNUSED_BITS_TO_WARN = 4


def resolve_bit_depth(split: Split, config: DataConfig) -> int | None:
    """Return `data.bit_depth`, else the maximum over 16-bit training images, else None."""
    if config.bit_depth or split.index.image_stats is None:
        return config.bit_depth
    return int(split.index.image_stats["bit_depth"][split.role == TRAIN].max(initial=0)) or None


def check_bit_depth(split: Split, config: DataConfig, issues: IssueCollector) -> None:
    """Report images whose pixel values exceed the model's bit depth, or use little of it."""
    index = split.index
    bit_depth = resolve_bit_depth(split, config)
    if index.image_stats is None:
        return
    used_bits = index.image_stats["bit_depth"]
    if bit_depth is None:
        is_ambiguous = _find_ambiguous_images(index)
        issues.add_error(
            "These images are stored with 16 bits, and no training image gives their bit depth. "
            "Set data.bit_depth to the camera's depth:",
            (index.paths[sample_index] for sample_index in np.flatnonzero(is_ambiguous)),
        )
        return
    issues.add_error(
        f"These images have pixel values beyond the model's {bit_depth} bits. Set data.bit_depth "
        f"to the camera's depth, which is {used_bits.max()} or more:",
        (index.paths[sample_index] for sample_index in np.flatnonzero(used_bits > bit_depth)),
    )
    max_bits_by_domain = {
        index.domains[code]: used_bits[indices].max()
        for code, indices in group_indices_by(index.domain).items()
    }
    issues.add_warning(
        f"At {bit_depth} bits these domains are almost black. Save all cameras at one depth, and "
        "give it in data.bit_depth:",
        (
            f"{'the images' if name == DEFAULT_DOMAIN else name}: {max_bits} bits"
            for name, max_bits in max_bits_by_domain.items()
            if 0 < max_bits <= bit_depth - _MIN_UNUSED_BITS_TO_WARN
        ),
    )


def check_frame_bit_depth(frames: DatasetIndex, preprocess_config: PreprocessConfig) -> None:
    """Raise `DgdeployError` if a site's `frames` need a bit depth that the run does not record."""
    if discard_unconfirmed_depth(preprocess_config).bit_depth is not None:
        return
    ambiguous_indices = np.flatnonzero(_find_ambiguous_images(frames))
    if len(ambiguous_indices):
        raise DgdeployError(
            f"{frames.get_path(ambiguous_indices[0])} is stored with 16 bits, and the run does not "
            "record a bit depth. Save the frames with 8 bits, or train with data.bit_depth set to "
            "the camera's depth."
        )


def _find_ambiguous_images(index: DatasetIndex) -> NDArray[np.bool_]:
    """Return whether each image is stored with 16 bits, but uses too few to prove that depth."""
    assert index.image_stats is not None
    used_bits = index.image_stats["bit_depth"]
    return np.asarray((used_bits > 0) & (used_bits <= MAX_AMBIGUOUS_BIT_DEPTH))
