import gc
import os
import random
import sys

import numpy as np
import pytest
import torch
from problems import TARGETS

from csr_attention.engines.fused.tile.engine import Tile
from csr_attention.runtime import gpus

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"  # for the processes that tests start

if not hasattr(torch.jit, "script"):  # PyG 2.8 calls it on import, so its tests skip as if it were absent
    sys.modules["torch_geometric"] = None


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="also run the whole products of variants")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    """Slow tests lie together, and the default would leave them all to one worker."""
    from xdist.scheduler import WorkStealingScheduling

    return WorkStealingScheduling(config, log) if config.getoption("dist") == "load" else None


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Imports and collected tests are millions of objects that never die, so the garbage collector is spared them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_generate_tests(metafunc):
    """A test with a `target` argument runs on every device and engine, or on those that its `engines` mark names."""
    if "target" in metafunc.fixturenames and not any(
        "target" in mark.args[0] for mark in metafunc.definition.iter_markers("parametrize")
    ):
        mark = metafunc.definition.get_closest_marker("engines")
        metafunc.parametrize("target", [t for t in TARGETS if mark is None or t.values[0].engine in mark.args])


def pytest_collection_modifyitems(config, items):
    if not config.getoption("exhaustive"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("exhaustive")])
        items[:] = [item for item in items if not item.get_closest_marker("exhaustive")]
    capability = gpus.describe(torch.device("cuda", 0)).capability if torch.cuda.is_available() else (0, 0)
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
        elif item.get_closest_marker("tiles") and capability < (8, 0):
            item.add_marker(pytest.mark.skip(reason="needs a GPU of compute capability 8.0 or more"))
        elif item.get_closest_marker("hopper") and capability != (9, 0):
            item.add_marker(pytest.mark.skip(reason="needs a Hopper GPU"))


@pytest.fixture(autouse=True)
def seeded():
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def declared_afresh(monkeypatch):
    """Each pattern's launches on `tile` are declared for it alone, in plain numbers, so that a test can watch."""
    monkeypatch.setattr(Tile, "plans", lambda *args, **kwargs: None)


@pytest.fixture
def tf32():
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision("highest")


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)
