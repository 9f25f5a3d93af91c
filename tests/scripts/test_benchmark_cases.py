"""The benchmark's cases, peers and reference, at toy sizes. Nothing here asserts a speed."""

from dataclasses import replace

import pytest
import torch
from bench import case, measure, reference
from bench.case import Layout, Setup
from bench.cases import catalogue
from bench.cases import patterns as bench_patterns
from bench.cases.workloads import WORKLOADS
from bench.ours import ENGINES
from bench.peers import FLEX_BLOCKS, PEERS, flex, paddle
from bench.trial import Trials
from torch.nn.attention.flex_attention import create_mask

from csr_attention import Pattern, patterns
from csr_attention.compat.deepspeed import BigBirdSparsityConfig

ENTRIES = catalogue(Setup("cpu"))
JOBS = [name for name, entry in ENTRIES.items() if entry.group == "jobs"]
OTHERS = ["graph-hubs", "topk-gqa", "documents", "conv-graph-hubs-16", "documents-1024", "window-256", "quickstart"]
BLOCKS = ["triton-1x8x64", "deepspeed-1x8x64", "fixed-16", "bigbird-128"]
WITH_PYG = ("graph-", "conv-", "molecules", "sampled", "weather", "gat")


@pytest.fixture(autouse=True)
def small(monkeypatch):
    monkeypatch.setattr(case, "FEWEST_ROWS", 128)
    monkeypatch.setattr(reference, "SAMPLED_ROWS", 6)
    yield
    torch.set_float32_matmul_precision("highest")


def trials_of(name, device="cpu", size=1e-6):
    if name.startswith(WITH_PYG):
        pytest.importorskip("torch_geometric")
    return Trials(ENTRIES[name], Setup(device, size))


def error(trials, name):
    contestant = trials.make(name)
    exact = reference.Reference(trials.case, contestant.formula) if contestant.formula else trials.reference
    return max(exact.errors(contestant.results(exact.grad_out())).values())


def assert_masks(mask, expected):
    """The elements are those expected, and so are the blocks that are visited and those that need no mask."""
    batch, heads, rows, keys = expected.shape
    assert torch.equal(create_mask(mask.mask_mod, batch, heads, rows, keys, "cpu"), expected)
    height, width = mask.BLOCK_SIZE
    padded = torch.nn.functional.pad(expected, (0, -keys % width, 0, -rows % height))
    tiles = padded.unflatten(3, (-1, width)).unflatten(2, (-1, height))
    assert torch.equal(mask.to_dense().bool(), tiles.any((3, 5)))
    assert torch.equal(mask.full_kv_num_blocks.long(), tiles.all((3, 5)).sum(3))


@pytest.mark.parametrize("name", JOBS + OTHERS + BLOCKS)
def test_every_contestant_on_the_cpu_computes_its_case(name):
    trials, entry = trials_of(name), ENTRIES[name]
    assert set(entry.others) <= {*trials.case.others, *ENGINES} and entry.yardstick in (None, *entry.others)
    on_cpu = [c for c in entry.others if c not in PEERS or "cpu" in set(PEERS[c].devices) & set(PEERS[c].by_default)]
    for contestant in ["auto", *(c for c in on_cpu if (name, c) != ("topk-gqa", "scatter"))]:
        assert error(trials, contestant) < 2e-5, contestant


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("peer", "name"),
    [("paddle", "topk-gqa"), ("sdpa-efficient", "dilated"), ("flash", "packed"), ("flash", "longformer-dropout")],
)
def test_cuda_peers_compute_their_case(peer, name):
    assert error(trials_of(name, "cuda"), peer) < 2.5e-2


@pytest.mark.parametrize("name", WORKLOADS)
def test_flex_is_given_exactly_the_workload(name):
    workload = replace(WORKLOADS[name], cpu_n=196)
    problem = workload.problem(Setup("cpu"))
    expected = Pattern(problem.offset, problem.columns).to_dense()
    assert torch.equal(problem.dense_mask(), expected)
    if expected.shape[1] > 1:
        expected = expected.repeat_interleave(problem.heads // expected.shape[1], 1)
    assert_masks(flex.block_mask(problem, workload.rule and workload.rule(196)), expected)


@pytest.mark.parametrize(("left", "right"), [(255, 0), (256, 256), (1, 127)])
def test_flex_is_given_exactly_the_band(left, right):
    assert_masks(flex.band_mask(640, left, right, "cpu"), patterns.window(640, left, right).to_dense())


@pytest.mark.parametrize("block", [16, 128])
@pytest.mark.parametrize("flex_block", [(128, 128), *FLEX_BLOCKS.values()], ids=str)
def test_flex_is_given_exactly_the_layout(flex_block, block):
    layout = BigBirdSparsityConfig(1, block).make_layout(640)[0]
    assert_masks(flex.layout_mask(layout, block, flex_block), Pattern.from_block_layout(layout, block).to_dense())


def test_the_softmax_of_the_paddle_recipe_compiles():
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
    _, program = nvrtc.nvrtcCreateProgram(paddle.SOFTMAX_SOURCE.read_bytes(), b"softmax.cu", 0, [], [])
    assert nvrtc.nvrtcCompileProgram(program, 0, []) == (0,)


@pytest.mark.parametrize("name", ["random-1", "random-10", "documents", "graph-hubs", "mesh-knn"])
def test_size_multiplies_the_rows_but_not_their_length(name, monkeypatch):
    monkeypatch.setattr(bench_patterns, "random", lambda n, per_row: (None, range(n * per_row)))
    monkeypatch.setattr(bench_patterns, "power_law", lambda n, edges: (None, range(edges)))
    monkeypatch.setattr(bench_patterns, "nearest", lambda n, k: (None, range(n * k)))

    def entries(size):
        n = WORKLOADS[name].rows(Setup("cuda", size))
        if name == "documents":
            lengths = bench_patterns.document_lengths(n)
            return int((lengths * (lengths + 1) // 2).sum())
        return len(WORKLOADS[name].pairs(n)[1])

    assert entries(10) / entries(1) == pytest.approx(10, rel=1e-3)


@pytest.mark.parametrize("spoilt", range(4))
@pytest.mark.parametrize("value", [1.0, torch.nan])
def test_the_reference_sees_an_error_in_each_result(spoilt, value):
    qkv = Layout(1, 2, 4, kv_heads=1, dtype=torch.float32).draw("cpu", 20, 20)
    formula = reference.by_rule(qkv, bench_patterns.band_rule(20))
    exact = reference.Reference(case.Case(qkv, formula, None, {}), formula)
    attend = torch.nn.functional.scaled_dot_product_attention
    dense = case.by_autograd(lambda *qkv: attend(*qkv, is_causal=True, enable_gqa=True), qkv)
    results = [t.detach() for t in dense.results(exact.grad_out())]
    results[spoilt][0, 0, -1, 0] += value
    assert [error > exact.tolerance for error in exact.errors(results).values()] == [i == spoilt for i in range(4)]


def test_a_new_pattern_is_built_in_every_step(monkeypatch):
    step, built, original = trials_of("dilated").make("new").step, [], Pattern.__init__
    monkeypatch.setattr(Pattern, "__init__", lambda *args: built.append(original(*args)))
    step(), step()
    assert len(built) == 2


def test_the_peak_counts_inputs_outputs_and_gradients(device):
    trials = trials_of("dilated", device)
    row = trials.run("staged", seconds=0)
    assert (row["status"], row["engine"]) == ("ok", "staged") and row["step_ms"] > 0
    assert row["peak_bytes"] >= 8 * trials.case.inputs[0].nbytes


def test_memory_tells_what_is_kept_from_the_peak(device):
    with measure.memory(device) as used:
        kept = torch.empty(2**18, dtype=torch.uint8, device=device)
        torch.empty(2**19, dtype=torch.uint8, device=device)
    assert (used.kept, used.peak) == (kept.nbytes, 2**18 + 2**19)


def test_the_time_is_that_after_the_device_has_slowed_down(monkeypatch):
    clock = [0.0]

    def step():
        clock[0] += 0.001 if clock[0] < 0.2 else 0.002

    monkeypatch.setattr(measure.time, "perf_counter", lambda: clock[0])
    assert measure.step_ms(step, "cpu") == pytest.approx(2)
