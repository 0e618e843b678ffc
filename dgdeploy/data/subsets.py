"""A dataset's predefined split: `train`, `val` and `test` directories or manifest cells."""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache

from dgdeploy.data.index import DEFAULT_DOMAIN, Sample
from dgdeploy.data.issues import IssueCollector
from dgdeploy.formatting import normalize_name

_SUBSET_NAME = re.compile(
    r"(?:[a-z0-9]+[-_ ])?"
    r"(?:(?P<train>train|training|trainval)"
    r"|(?P<validation>val|valid|validate|validation|dev|eval|evaluation)"
    r"|(?P<test>test|testing|hold[-_ ]?out|held[-_ ]?out))"
    r"(?:[-_ ]?(?:set|split|data|dataset|images|imgs|[0-9]+))?"
)
_TEST_DOMAIN_SUFFIX = "/test"


@lru_cache(maxsize=4096)
def parse_subset(name: str) -> str | None:
    """Return "train", "validation" or "test" if `name` is a name for that subset, else None."""
    match = _SUBSET_NAME.fullmatch(name.strip().casefold())
    return match.lastgroup if match else None


def count_subsets(names: Iterable[str]) -> int:
    """Return the number of different subsets that `names` refer to."""
    return len({parse_subset(name) for name in names} - {None})


def get_base_domain(domain: str) -> str:
    """Return the domain name without its subset: `line1` for `line1/test`, `all` for `train`."""
    return DEFAULT_DOMAIN if parse_subset(domain) else domain.removesuffix(_TEST_DOMAIN_SUFFIX)


def assign_subsets(samples: list[Sample], issues: IssueCollector) -> None:
    """Set each sample's `subset`, and move test images to domains that contain no other images.

    Args:
        samples: Modified in place. On input, `subset` is the text that a manifest gives, if any.
        issues: Receives the values that name no subset.
    """
    values = {sample.subset for sample in samples if sample.subset}
    unknown_values = sorted(value for value in values if not parse_subset(value))
    if count_subsets(values):
        issues.add_error(
            "These values in the split column are not train, val or test. Correct them, or set "
            "data.split_column = '' to ignore the column:",
            unknown_values,
        )
        subsets = [parse_subset(sample.subset or "") for sample in samples]
    else:
        issues.add_warning(
            "The split column is not used, because none of its values is train, val or test:",
            unknown_values,
        )
        subsets = _read_directory_subsets(samples)

    source_domains = {
        sample.domain for sample, subset in zip(samples, subsets, strict=True) if subset != "test"
    }
    for sample_index, (sample, subset) in enumerate(zip(samples, subsets, strict=True)):
        domain = sample.domain
        if subset == "test" and domain in source_domains:
            domain = "test" if domain == DEFAULT_DOMAIN else domain + _TEST_DOMAIN_SUFFIX
        if subset != sample.subset or domain != sample.domain:
            samples[sample_index] = sample._replace(domain=domain, subset=subset)


def _read_directory_subsets(samples: list[Sample]) -> list[str | None]:
    """Return the subset that each sample's directories name. A class such as `train` names none."""
    directory_label_pairs = {(sample.path.rpartition("/")[0], sample.label) for sample in samples}
    names_by_key: dict[tuple[str, str | None], dict[int, str]] = {}
    names_by_level = defaultdict(set)
    for directory, label in directory_label_pairs:
        names = dict(enumerate(map(normalize_name, directory.split("/"))))
        label_levels = [level for level, name in names.items() if name == label]
        if label_levels:
            del names[label_levels[-1]]
        names_by_key[directory, label] = names
        for level, name in names.items():
            names_by_level[level].add(name.casefold())

    split_levels = [
        level
        for level, level_names in sorted(names_by_level.items())
        if count_subsets(level_names) > 1
        or (len(level_names) > 1 and level_names & {"test", "testing"})
    ]
    subset_by_key = {}
    for key, names in names_by_key.items():
        subsets = {parse_subset(names.get(level, "")) for level in split_levels}
        by_priority = (name for name in ("test", "validation", "train") if name in subsets)
        subset_by_key[key] = next(by_priority, None)
    return [subset_by_key[sample.path.rpartition("/")[0], sample.label] for sample in samples]
