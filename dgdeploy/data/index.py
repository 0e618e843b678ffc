"""The dataset index: the path, class, domain, context and hashes of each image, as columns."""

import hashlib
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dgdeploy.array_types import HashArray, IndexArray

DEFAULT_DOMAIN = "all"
_ADAPTED_SUFFIX = " (adapted)"
SUBSETS = (None, "train", "validation", "test")
_ARRAY_FIELDS = (
    "optional_label",
    "domain",
    "context",
    "file_hash",
    "group",
    "image_stats",
    "subset",
)


class Sample(NamedTuple):
    """One image, as listed by a directory or a manifest."""

    path: str
    """Relative to the dataset root, with forward slashes."""
    label: str | None
    """The class name, or None if the image is unlabelled."""
    domain: str = DEFAULT_DOMAIN
    context: str | None = None
    """The attribute that DecAug separates from the class. Defaults to the domain."""
    group: str | None = None
    """Shared by images that are not independent, such as the frames of one clip."""
    subset: str | None = None
    """The subset of a predefined split that contains the image."""


@dataclass(frozen=True, eq=False)
class DatasetIndex:
    """Images with their class, domain and context, each encoded as an index into a name tuple."""

    root: Path
    paths: list[str]
    classes: tuple[str, ...]
    """Empty if the images are unlabelled."""
    domains: tuple[str, ...]
    contexts: tuple[str, ...]
    optional_label: IndexArray | None
    """None if the images are unlabelled. Read it through `has_labels` and `label`."""
    domain: IndexArray
    context: IndexArray
    file_hash: HashArray
    """The hash of each file's content."""
    group: HashArray
    """The hash of each image's group name, or its pixel hash if it has no group."""
    image_stats: NDArray[Any] | None = None
    """One `IMAGE_STATS_DTYPE` record per image. Not stored in a run."""
    subset: NDArray[np.int8] | None = None
    """Each image's index into `SUBSETS`. Not stored in a run."""

    @classmethod
    def from_samples(
        cls,
        root: Path,
        samples: Sequence[Sample],
        file_hash: HashArray,
        group: HashArray,
        image_stats: NDArray[Any] | None = None,
    ) -> "DatasetIndex":
        """Build an index by encoding the names in `samples`. All domains share one class list.

        Raises:
            ValueError: `samples` mixes labelled and unlabelled images.
        """
        class_names = [sample.label for sample in samples if sample.label is not None]
        if class_names and len(class_names) != len(samples):
            raise ValueError(
                f"samples must be all labelled or all unlabelled, got {len(class_names)} labels "
                f"for {len(samples)} samples."
            )
        classes, label = _encode_names(class_names)
        domains, domain = _encode_names([sample.domain for sample in samples])
        contexts, context = _encode_names([sample.context or sample.domain for sample in samples])
        return cls(
            root=root,
            paths=[sample.path for sample in samples],
            classes=classes,
            domains=domains,
            contexts=contexts,
            optional_label=label if len(label) == len(samples) else None,
            domain=domain,
            context=context,
            file_hash=file_hash,
            group=group,
            image_stats=image_stats,
            subset=np.fromiter((SUBSETS.index(sample.subset) for sample in samples), np.int8),
        )

    def __len__(self) -> int:
        return len(self.paths)

    @property
    def has_labels(self) -> bool:
        """Whether `label` is available."""
        return self.optional_label is not None

    @property
    def label(self) -> IndexArray:
        """Each image's index into `classes`. Raises `ValueError` unless `has_labels`."""
        if self.optional_label is None:
            raise ValueError(f"The index of {self.root} has no labels. Check has_labels first.")
        return self.optional_label

    @property
    def class_partition(self) -> IndexArray:
        """One code per class, for comparisons within a class. All 0 if there are no labels."""
        return self.label if self.has_labels else np.zeros_like(self.domain)

    @property
    def stratum(self) -> IndexArray:
        """One code per (domain, class) pair, or per domain if there are no labels."""
        if not self.has_labels:
            return self.domain
        return self.domain * len(self.classes) + self.label

    @property
    def pixel_hash(self) -> HashArray:
        """The hash of each image's decoded pixels, or of its file without `image_stats`."""
        return self.file_hash if self.image_stats is None else self.image_stats["pixel_hash"]

    @property
    def is_adapted(self) -> NDArray[np.bool_]:
        """Whether each image is in the domain of a site that a model adapted on."""
        is_adapted_code = np.array([is_adapted_domain(name) for name in self.domains], bool)
        return is_adapted_code[self.domain]

    def select_images(self, selection: NDArray[Any]) -> "DatasetIndex":
        """Return the images that a boolean mask or an index array selects, keeping all names."""
        indices = np.flatnonzero(selection) if selection.dtype == bool else selection
        columns = {}
        for name in _ARRAY_FIELDS:
            column = getattr(self, name)
            if column is not None:
                columns[name] = column[indices]
        return replace(self, paths=[self.paths[index] for index in indices], **columns)

    def with_classes(self, classes: tuple[str, ...]) -> "DatasetIndex":
        """Return a copy whose labels index `classes`, a superset of the current classes."""
        code_by_name = {name: code for code, name in enumerate(classes)}
        new_codes = np.array([code_by_name[name] for name in self.classes])
        return replace(self, classes=classes, optional_label=new_codes[self.label])

    def without_labels(self) -> "DatasetIndex":
        """Return an unlabelled copy."""
        return replace(self, classes=(), optional_label=None)

    def as_domain(self, name: str) -> "DatasetIndex":
        """Return a copy in which every image belongs to the domain `name`."""
        return replace(self, domains=(name,), domain=np.zeros_like(self.domain))

    def get_path(self, index: int) -> Path:
        """Return the path of the image at `index`."""
        return self.root / self.paths[index]

    def list_test_domains(self) -> tuple[str, ...]:
        """Return the domains that consist of a predefined split's test images."""
        if self.subset is None:
            return ()
        is_test = self.subset == SUBSETS.index("test")
        codes = np.setdiff1d(self.domain[is_test], self.domain[~is_test])
        return tuple(self.domains[code] for code in codes)

    def list_present_domains(self) -> tuple[str, ...]:
        """Return the domains that have at least one image in this index."""
        return tuple(self.domains[code] for code in np.unique(self.domain))


def format_adapted_domain(name: str) -> str:
    """Return the domain name of the frames from the site `name` that a model adapted on."""
    return name + _ADAPTED_SUFFIX


def is_adapted_domain(name: str) -> bool:
    """Return whether `name` is a result of `format_adapted_domain`."""
    return name.endswith(_ADAPTED_SUFFIX)


def compute_hash64(content: bytes | memoryview) -> int:
    """Return the first 64 bits of the SHA-256 of `content`."""
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "big")


def sort_naturally(names: Iterable[str]) -> list[str]:
    """Sort `names`, comparing runs of digits numerically: 1, 2, 10."""

    def get_sort_key(name: str) -> tuple[list[str | int], str]:
        tokens: list[Any] = re.split(r"([0-9]+)", name)
        tokens[1::2] = map(int, tokens[1::2])
        return tokens, name

    return sorted(names, key=get_sort_key)


def group_indices_by(codes: NDArray[Any]) -> dict[int, IndexArray]:
    """Map each distinct value of `codes`, in ascending order, to the indices that have it."""
    order = np.argsort(codes, kind="stable")
    values, starts = np.unique(codes[order], return_index=True)
    return dict(zip(values.tolist(), np.split(order, starts[1:]), strict=False))


def find_hash_indices(hashes: HashArray, known_hashes: Iterable[int]) -> IndexArray:
    """Return the index in `known_hashes` of each of `hashes`. A missing one raises `KeyError`."""
    index_by_hash = {file_hash: index for index, file_hash in enumerate(known_hashes)}
    return np.array([index_by_hash[file_hash] for file_hash in hashes.tolist()], np.int64)


def _encode_names(names: list[str]) -> tuple[tuple[str, ...], IndexArray]:
    """Return the distinct names in natural order, and each name's index into them."""
    distinct_names = tuple(sort_naturally(set(names)))
    code_by_name = {name: code for code, name in enumerate(distinct_names)}
    codes = np.fromiter((code_by_name[name] for name in names), np.int64, len(names))
    return distinct_names, codes
