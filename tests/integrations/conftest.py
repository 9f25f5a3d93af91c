"""Watches and steers the PyG layers. Their modules are named as text, since PyG may be absent."""

import pkgutil

import pytest

LAYER = "csr_attention.integrations.pyg.layer"


def calls_of(monkeypatch, name):
    calls, function = [], pkgutil.resolve_name(name)
    monkeypatch.setattr(name, lambda *args: calls.append(None) or function(*args))
    return calls


@pytest.fixture(params=["by pattern", "by stages", "by edges"])
def route(request, monkeypatch):
    """On the CPU small graphs go by their edges, unless made to do as large ones do, or as on a GPU."""
    is_on_gpu = "device" in request.fixturenames and request.getfixturevalue("device") != "cpu"
    if is_on_gpu and request.param != "by pattern":
        pytest.skip("a route of the CPU")
    if request.param != "by edges":
        monkeypatch.setattr(f"{LAYER}.has_few_messages", lambda *_: False)
    if request.param == "by pattern":
        monkeypatch.setattr(f"{LAYER}.ByStages", pkgutil.resolve_name(f"{LAYER}.ByPattern"))


@pytest.fixture
def builds(monkeypatch):
    """One item for each pattern built from a graph. Small graphs get one too."""
    monkeypatch.setattr(f"{LAYER}.has_few_messages", lambda *_: False)
    return calls_of(monkeypatch, "csr_attention.integrations.pyg.graphs._Entry")


@pytest.fixture
def fused(monkeypatch):
    """One item for each call that is not left to PyG."""
    return calls_of(monkeypatch, f"{LAYER}.Layer._route")
