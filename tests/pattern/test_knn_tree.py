"""`knn` gives the same with SciPy's tree as by comparing every pair."""

import pytest
import torch

from csr_attention import patterns
from csr_attention.pattern.builders import neighbours

pytest.importorskip("scipy")

POINTS = {
    "scattered": lambda: torch.randn(400, 3) + 1000,
    "batch": lambda: torch.rand(2, 400, 2),
    "grid": lambda: torch.cartesian_prod(*[torch.arange(20.0)] * 2),
    "twins": lambda: torch.rand(40, 1).repeat(10, 1),
}


@pytest.fixture
def trees(monkeypatch):
    """One item for each tree."""
    calls, search = [], neighbours._by_tree
    monkeypatch.setattr(neighbours, "_by_tree", lambda *args: calls.append(None) or search(*args))
    for name in ("TREE_POINTS", "TREE_POINTS_ON_A_GPU"):
        monkeypatch.setattr(neighbours, name, 100)
    return calls


@pytest.mark.parametrize("k", [1, 7])
@pytest.mark.parametrize("kind", POINTS)
def test_the_tree_changes_no_result(device, kind, k, trees, monkeypatch):
    points = POINTS[kind]().to(device)
    keys = points.flatten(0, -2)[:300]
    calls = [{}, {"include_self": False}, {"keys": keys}]
    found = [patterns.knn(points, k, **options) for options in calls]
    found.append(patterns.knn(keys, k, keys=points))
    assert len(trees) >= 4
    monkeypatch.setattr(neighbours, "TREE_COORDINATES", 0)
    expected = [*(patterns.knn(points, k, **options) for options in calls), patterns.knn(keys, k, keys=points)]
    assert all(a.equal(b) and a.device == points.device for a, b in zip(found, expected))


@pytest.mark.parametrize("include_self", [True, False])
@pytest.mark.parametrize("kind", ["grid", "twins"])
def test_too_many_ties_are_left_to_the_tree(kind, include_self, trees, monkeypatch):
    monkeypatch.setattr(neighbours, "TIED_PAIRS", 0)
    points = POINTS[kind]().double()
    mask = patterns.knn(points, 7, include_self=include_self).to_dense()[0, 0]
    distances = (points[:, None] - points).norm(dim=2).fill_diagonal_(-1 if include_self else torch.inf)
    assert torch.equal(distances[mask].view(-1, 7).sort().values, distances.sort().values[:, :7]) and trees
