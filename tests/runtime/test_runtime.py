"""Threads, streams, CUDA graphs, host syncs and memory."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from problems import SCORE_OPTIONS, TARGETS, make_counts
from steps import planned, step, waits

from csr_attention.engines.staged import cusparse
from csr_attention.runtime import private, recipe, workspace

ON_CUDA = [t for t in TARGETS if t.id.startswith("cuda")]
on_cuda = pytest.mark.parametrize("target", ON_CUDA)
fused = pytest.mark.parametrize("target", [t for t in ON_CUDA if t.id not in ("cuda-staged", "cuda-chunked")])


@pytest.mark.parametrize("raw", [False, True], ids=["pattern", "raw"])
def test_threads_share_a_new_pattern(target, raw):
    problem = target.problem(make_counts("hubs", 600, 600), heads=2)
    expected = step(target, planned(problem))
    problem = problem if raw else planned(problem)
    with ThreadPoolExecutor(4) as pool:
        for found in pool.map(lambda _: step(target, problem), range(12)):
            torch.testing.assert_close(found, expected)


@fused
def test_threads_share_a_streams_workspace(target):
    problem = planned(target.problem(make_counts("hubs", 600, 600), heads=2))
    problems = [problem.having(value=torch.randn_like(problem.arguments["value"])) for _ in range(4)]
    expected = [step(target, each) for each in problems]

    def repeat(each):
        with torch.autograd.set_multithreading_enabled(False):  # or one worker would run every backward in turn
            return [step(target, each) for _ in range(50)]

    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(repeat, problems)), [[each] * 50 for each in expected])


def test_backward_twice_and_inputs_left_untouched(target):
    problem = target.problem(make_counts("hubs", 600, 600), SCORE_OPTIONS, heads=2)
    tensors = [problem.grad_out, *(x for x in problem.arguments.values() if torch.is_tensor(x))]
    before = [t.clone() for t in tensors]
    query = problem.arguments["query"].requires_grad_()
    out = target.attend(**problem.arguments)
    first, second = (torch.autograd.grad(out, query, problem.grad_out, retain_graph=True) for _ in range(2))
    torch.testing.assert_close(second, first)
    torch.testing.assert_close(tensors, before, rtol=0, atol=0)


def test_a_step_leaves_no_reference_cycle(target):
    problem = planned(target.problem(make_counts("band", 70, 70), SCORE_OPTIONS))
    step(target, problem)
    gc.disable()
    try:
        query = problem.arguments["query"].clone().requires_grad_()
        out, lse = target.attend_with_lse(**problem.having(query=query).arguments)
        references = [weakref.ref(x) for x in (query, out, lse, problem.arguments["offset"])]
        del problem, query, out, lse
        assert [reference() for reference in references] == [None] * 4
    finally:
        gc.enable()


@on_cuda
def test_work_follows_the_current_stream(target):
    """Each stream is kept busy before its inputs are written, so a launch on any other stream reads zeros."""
    problem = target.problem(make_counts("hubs", 600, 600), heads=2)
    expected, problem = step(target, planned(problem)), planned(problem)
    values = [torch.zeros_like(problem.arguments["value"]) for _ in range(3)]
    torch.cuda.synchronize()
    found = []
    for value in values:
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(20_000_000)
            found.append(step(target, problem.having(value=value.copy_(problem.arguments["value"]))))
    torch.cuda.synchronize()
    torch.testing.assert_close(found, [expected] * 3)


@fused
@pytest.mark.parametrize("raw", [False, True], ids=["pattern", "raw"])
@pytest.mark.parametrize("options", ["", SCORE_OPTIONS], ids=["plain", "options"])
def test_no_host_sync_after_the_first_step(target, options, raw):
    problem = target.problem(make_counts("hubs", 1100, 1100), options, heads=2).having(is_causal=bool(options))
    problem = problem if raw else planned(problem)
    step(target, problem)
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = step(target, problem) + step(target, problem.having(query_start=3 if options else None))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(tensor.isfinite().all() for tensor in found)


@fused
@pytest.mark.parametrize("name", ["hubs", "band"])
def test_a_new_pattern_waits_once(target, name):
    problem = target.problem(make_counts(name, 1100, 1100), heads=2)
    step(target, planned(problem))
    with waits() as found:
        step(target, planned(problem))
    assert len(found) == 1, found


@fused
@pytest.mark.parametrize("options", ["", SCORE_OPTIONS], ids=["plain", "options"])
def test_a_cuda_graph_replays_a_step_on_new_inputs_with_fresh_dropout(target, options):
    problem = planned(target.problem(make_counts("hubs", 1100, 1100), options, heads=2))
    step(target, problem)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step(target, problem)
    for seed in range(3):
        problem.arguments["query"].normal_()
        torch.manual_seed(seed)
        graph.replay()
        torch.manual_seed(seed)
        torch.testing.assert_close(captured, step(target, problem))
    previous = captured[0].clone()
    graph.replay()
    assert torch.equal(captured[0], previous) == (not options)


@on_cuda
@pytest.mark.parametrize("spare", [0, 4, 16, 64])
def test_usable_after_running_out_of_memory(target, spare):
    """With `spare` MiB the failure comes at a different place: in checking, planning, the forward or the backward."""
    problem = target.problem(make_counts("hubs", 2000, 2000), batch=16, heads=16)
    expected = step(target, planned(problem))
    gc.collect()
    torch.cuda.empty_cache()
    limit = torch.cuda.memory_reserved() + spare * 2**20
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    try:
        with pytest.raises(torch.OutOfMemoryError):
            [step(target, problem) for _ in range(1000)]
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    torch.testing.assert_close(step(target, problem), expected)


@on_cuda
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_gpu_that_is_not_the_current_one(target):
    other = target._replace(device="cuda:1")
    problem = other.problem(make_counts("hubs", 600, 600), SCORE_OPTIONS)
    other.check(problem)
    with pytest.raises(ValueError, match="columns is on cuda:0.*cuda:1"):
        other.run(problem.having(columns=problem.arguments["columns"].to("cuda:0")))
    assert torch.cuda.current_device() == 0


@on_cuda
def test_a_torch_without_its_private_allocator(target, monkeypatch):
    for module in (cusparse, recipe, workspace):
        monkeypatch.setattr(module, "empty_strided", private.cuda._public_empty_strided)
    target.check(target.problem(make_counts("hubs", 600, 600), heads=2))
