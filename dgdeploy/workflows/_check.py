"""The `check` workflow: image counts and data issues, before training."""

from collections.abc import Iterable

import msgspec
import numpy as np

from dgdeploy.array_types import IndexArray, PathLike
from dgdeploy.config.schema import Recipe
from dgdeploy.data.builder import build_split, load_recipe_with_data
from dgdeploy.data.index import group_indices_by
from dgdeploy.data.issues import DataIssue, IssueCollector
from dgdeploy.data.split import EXCLUDED, HELD_OUT, VALIDATION, Split


class DomainCount(msgspec.Struct, frozen=True):
    """The readable images of one domain."""

    held_out: bool
    images: int
    validation: int
    groups: int
    classes: dict[str, int]
    excluded: int = 0
    """Held-out images that are not scored, because they are copies of source images."""


class DataCheckResult(msgspec.Struct, frozen=True):
    """Image counts and data issues. `train` starts only if `errors` is empty."""

    images: int
    classes: dict[str, int]
    domains: dict[str, DomainCount]
    errors: list[DataIssue]
    warnings: list[DataIssue]


def check(
    recipe: PathLike | Recipe, *, data: PathLike | None = None, overrides: Iterable[str] = ()
) -> DataCheckResult:
    """Read every image and split the data, as `train` would, and report what was found.

    Args:
        recipe: A TOML file, or a `Recipe`.
        data: A copy of the recipe's data, which replaces `data.root`.
        overrides: Changes to the recipe, each `table.key=value`.

    Returns:
        The image counts, and all errors and warnings about the data.

    Raises:
        DgdeployError: The recipe is invalid, or the dataset cannot be listed.
    """
    config = load_recipe_with_data(recipe, overrides, data).data
    issues = IssueCollector()
    index, split = build_split(config, issues)
    split = split or Split(index, np.full(len(index), HELD_OUT, np.int8))

    def count_classes(indices: IndexArray) -> dict[str, int]:
        codes, counts = np.unique(index.label[indices], return_counts=True)
        return {index.classes[code]: int(count) for code, count in zip(codes, counts, strict=True)}

    held_out_domains = (*config.select_held_out(index.domains), *index.list_test_domains())
    domains = {
        index.domains[code]: DomainCount(
            held_out=index.domains[code] in held_out_domains,
            images=len(indices),
            validation=int((split.role[indices] == VALIDATION).sum()),
            groups=len(np.unique(split.index.group[indices])),
            classes=count_classes(indices),
            excluded=int((split.role[indices] == EXCLUDED).sum()),
        )
        for code, indices in group_indices_by(index.domain).items()
    }
    return DataCheckResult(
        images=len(index),
        classes=count_classes(np.arange(len(index))),
        domains=domains,
        errors=issues.errors,
        warnings=issues.warnings,
    )
