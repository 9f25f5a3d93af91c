"""What the GPU has yet to read stays alive, under a captured graph and on another stream; and nothing else does."""

import gc
import weakref

import pytest
import torch
from problems import SCORE_OPTIONS, TARGETS, make_counts
from steps import planned, step

from csr_attention.pattern import cache
from csr_attention.runtime import captures

fused = pytest.mark.parametrize("target", [t for t in TARGETS if t.id in ("cuda-gather", "cuda-tile")])


def overwrite_free_memory():
    """Takes what the current stream's allocator has free, and fills it with valid but wrong indices."""
    gc.collect()
    return [torch.zeros(size, dtype=torch.int32, device="cuda") for size in (1 << 18, 1 << 14, 1 << 10, 1) * 200]


def capture(target, problem):
    step(target, problem)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        return graph, step(target, problem)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("options", ["", SCORE_OPTIONS], ids=["plain", "options"])
def test_a_dropped_pattern_frees_its_plans_without_the_garbage_collector(target, options):
    """The first of a size declares the recipes, and the later ones reuse them."""
    problem = target.problem(make_counts("band", 200, 200), options, heads=2)
    gc.disable()
    try:
        for _ in range(3):
            step(target, own := planned(problem))
            held = [weakref.ref(tensor) for tensor in own.arguments["offset"].tensors()]
            del own
            assert [each() is None for each in held] == [True] * len(held)
    finally:
        gc.enable()


@fused
@pytest.mark.parametrize("options", ["", "bias"], ids=["plain", "bias"])
def test_a_graph_replays_after_the_cache_let_its_indices_go(target, options):
    problem = target.problem(make_counts("hubs", 600, 600), options, heads=2)
    expected = step(target, planned(problem))
    graph, captured = capture(target, problem)
    others = [(torch.arange(2, device="cuda"), torch.zeros(1, device="cuda").long()) for _ in range(cache.CAPACITY + 1)]
    for offset, columns in others:
        cache.cached_pattern(offset, columns, 1)
    _taken = overwrite_free_memory()
    graph.replay()
    torch.testing.assert_close(captured, expected)


@fused
def test_a_graph_holds_its_pattern_until_it_is_destroyed(target):
    problem = planned(target.problem(make_counts("hubs", 600, 600), heads=2))
    expected = step(target, problem)
    graph, captured = capture(target, problem)
    columns = weakref.ref(problem.arguments.pop("offset").indices()[1])
    _taken = overwrite_free_memory()
    graph.replay()
    torch.testing.assert_close(captured, expected)
    assert columns() is not None

    del graph, captured
    torch.cuda.synchronize()
    for _ in range(100):  # the driver reports the end from a thread of its own
        gc.collect()
        captures.release_finished()
        if columns() is None:
            break
    assert columns() is None


@pytest.mark.parametrize("target", [t for t in TARGETS if t.id.startswith("cuda")])
@pytest.mark.parametrize("options", ["", SCORE_OPTIONS], ids=["plain", "options"])
def test_a_pattern_may_be_dropped_while_another_stream_has_its_step_queued(target, options):
    """The NaN sends `tile` to its repair, which reads indices that it otherwise leaves alone."""
    problem = planned(target.problem(make_counts("band", 600, 600), options, heads=2).having(dropout_p=0.0))
    problem.arguments["value"][:, :, 300] = torch.nan
    expected = step(target, problem)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        step(target, problem)
        torch.cuda._sleep(1_000_000_000)
        found = step(target, problem)
    del problem.arguments["offset"]
    _taken = overwrite_free_memory()
    torch.cuda.synchronize()
    torch.testing.assert_close(found, expected, equal_nan=True)
