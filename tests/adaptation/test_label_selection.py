import numpy as np
import pytest

from dgdeploy.adaptation.label_selection import select_representatives


@pytest.mark.parametrize("seed", range(10))
def test_select_representatives_maximizes_the_gain_at_every_step(seed):
    generator = np.random.default_rng(seed)
    embeddings = generator.normal(size=(40, 8)).astype(np.float32)
    clusters = generator.integers(0, 25, 40)
    is_selected = np.arange(40) < seed % 3
    unit_vectors = embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True)
    similarity = unit_vectors @ unit_vectors.T
    selected = np.flatnonzero(is_selected).tolist()
    for index in select_representatives(embeddings, 40, clusters, is_selected):
        allowed = np.flatnonzero(~np.isin(clusters, clusters[selected])).tolist()
        objectives = {other: similarity[[*selected, other]].max(0).sum() for other in allowed}
        assert objectives[index] == pytest.approx(max(objectives.values()), abs=1e-4)
        selected.append(index)
    assert set(clusters[selected]) == set(clusters)


def test_select_representatives_selects_one_of_equal_embeddings():
    embeddings = np.array([[1, 0], [2, 0], [3, 0], [0, 1], [0, 0]], np.float32)
    assert select_representatives(embeddings, 5, np.arange(5), np.zeros(5, bool)) == [0, 3, 4]
