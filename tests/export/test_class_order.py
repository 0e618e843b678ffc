"""Matching an imported model's outputs to the classes of the data."""

import pytest

from dgdeploy import DgdeployError
from dgdeploy.export.class_order import resolve_output_indices

CLASSES = ("bent pin", "ok")


@pytest.mark.parametrize(
    ("requested_names", "metadata_names", "expected"),
    [
        ([], [], [0, 1]),
        ([], ["OK", "Bent_Pin"], [1, 0]),
        (["bent pin", "ok"], ["ok", "bent pin"], [0, 1]),
        ([], ["bent pin"], [1, 0]),
    ],
)
def test_resolve_output_indices_matches_names(requested_names, metadata_names, expected):
    assert resolve_output_indices(CLASSES, requested_names, metadata_names) == expected


@pytest.mark.parametrize(
    ("requested_names", "expected_message"),
    [(["ok"], "differ in: bent pin"), (["ok", "bent pin", "OK"], "duplicates: ok")],
)
def test_resolve_output_indices_rejects_non_permutation(requested_names, expected_message):
    with pytest.raises(DgdeployError, match=expected_message):
        resolve_output_indices(CLASSES, requested_names, [])
