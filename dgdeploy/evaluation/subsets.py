"""The subsets of a labelled or unlabelled index that the parity check tests and reports."""

import numpy as np

from dgdeploy.array_types import IndexArray
from dgdeploy.data.index import DatasetIndex, group_indices_by

MIN_DOMAIN_IMAGE_COUNT = 20
"""Domains with fewer images are merged into one table row."""


def group_by_domain(index: DatasetIndex) -> dict[str, IndexArray]:
    """Return the image indices of each domain, by its name."""
    domain_indices = group_indices_by(index.domain)
    return {index.domains[code]: indices for code, indices in domain_indices.items()}


def group_by_class(index: DatasetIndex) -> dict[str, IndexArray]:
    """Return the image indices of each class, under the title "class C"."""
    class_indices = group_indices_by(index.label)
    return {f"class {index.classes[code]}": indices for code, indices in class_indices.items()}


def group_by_stratum(index: DatasetIndex) -> dict[str, IndexArray]:
    """Return the image indices of each "class C of domain D". Empty if there is one domain."""
    if len(index.list_present_domains()) == 1:
        return {}
    strata = {}
    for indices in group_indices_by(index.stratum).values():
        class_name = index.classes[index.label[indices[0]]]
        domain_name = index.domains[index.domain[indices[0]]]
        strata[f"class {class_name} of domain {domain_name}"] = indices
    return strata


def group_table_rows(index: DatasetIndex, held_out: tuple[str, ...]) -> dict[str, IndexArray]:
    """Return the image indices of each table row: source domains first, small domains merged."""
    domains = group_by_domain(index)
    source_domains = {name: indices for name, indices in domains.items() if name not in held_out}
    held_out_domains = {name: indices for name, indices in domains.items() if name in held_out}
    source_rows = _merge_small_domains(source_domains, "small domains")
    held_out_rows = _merge_small_domains(held_out_domains, "small held-out domains")
    return source_rows | held_out_rows


def _merge_small_domains(domains: dict[str, IndexArray], title: str) -> dict[str, IndexArray]:
    small_names = [name for name in domains if len(domains[name]) < MIN_DOMAIN_IMAGE_COUNT]
    if len(small_names) < 2:
        return domains
    merged = dict(domains)
    small_indices = [merged.pop(name) for name in small_names]
    merged[f"({len(small_names)} {title})"] = np.concatenate(small_indices)
    return merged
