"""The benchmark's workloads, peers, runner and report. Nothing here asserts a speed."""

import json
import os
import sys
from dataclasses import replace

import benchmark
import pytest
import torch
from bench import flex, limits, paddle, report, runner, trial
from bench import patterns as bench_patterns
from bench.peers import PEERS
from bench.problem import NotApplicable, Problem
from bench.workloads import STANDARD, WORKLOADS, Layout

from csr_attention import Pattern, patterns


def small(name, device="cpu", **layout):
    workload = replace(WORKLOADS[name], n=324)
    layout = {"dim": 16, "dtype": torch.float32, **layout}
    return Problem.from_workload(replace(workload, layout=replace(workload.layout, **layout)), device)


def run_trial(contestant, problem):
    row = {}
    trial.run(contestant, problem, row, seconds=0)
    return row


@pytest.fixture
def settings(tmp_path):
    path = tmp_path / "results.json"
    path.write_text(json.dumps({"machine": None, "problems": {}, "rows": []}))
    return runner.Settings(["graph-small"], ["scatter", "auto"], "cpu", 0.1, 0, Layout(1, 1, 1), 0, path)


@pytest.mark.parametrize("name", [workload.name for workload in STANDARD])
def test_flex_is_given_exactly_the_pattern(name):
    problem = small(name)
    heads, n = problem.layout.heads, problem.num_rows
    expected = Pattern(problem.offset, problem.columns).to_dense()
    assert torch.equal(problem.dense_mask(), expected)
    expected = expected.repeat_interleave(heads // expected.shape[1], 1)
    mask = flex.block_mask(problem)
    b, h, i, j = (torch.arange(size).view(-1, *[1] * (3 - axis)) for axis, size in enumerate(expected.shape))
    assert torch.equal(mask.mask_mod(b, h, i, j).expand_as(expected), expected)
    visited = mask.to_dense().bool().repeat_interleave(128, 2).repeat_interleave(128, 3)[..., :n, :n]
    assert not (expected & ~visited).any()


def test_the_index_table_gives_the_same_pattern():
    problem = small("topk-gqa")
    assert patterns.top_k(problem.table).equal(Pattern(problem.offset, problem.columns))


@pytest.mark.parametrize("name", ["random-1", "random-10", "documents", "graph-hubs", "mesh-knn"])
def test_size_multiplies_the_rows_but_not_their_length(name, monkeypatch):
    monkeypatch.setattr(bench_patterns, "random", lambda n, per_row: (None, range(n * per_row)))
    monkeypatch.setattr(bench_patterns, "power_law", lambda n, edges: (None, range(edges)))
    monkeypatch.setattr(bench_patterns, "nearest", lambda n, k: (None, range(n * k)))

    def entries(multiplier):
        workload = WORKLOADS[name].sized("cuda", multiplier)
        if name == "documents":
            lengths = bench_patterns.document_lengths(workload.n)
            return int((lengths * (lengths + 1) // 2).sum())
        return len(workload.pairs(workload.n)[1])

    assert entries(10) / entries(1) == pytest.approx(10, rel=1e-3)


@pytest.mark.parametrize(
    ("peer", "name"),
    [("scatter", "window"), ("sdpa-cpu", "random-10"), ("sdpa-cpu", "topk-gqa"), ("pyg", "graph-hubs")],
)
def test_cpu_peers_compute_the_same_attention(peer, name):
    if peer == "pyg":
        pytest.importorskip("torch_geometric")
    assert max(run_trial(peer, small(name))["errors"].values()) < 1e-5


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("peer", "name"),
    [("paddle", "topk-gqa"), ("paddle", "paddle-fp32"), ("sdpa-efficient", "dilated"), ("flash", "documents")],
)
def test_cuda_peers_compute_the_same_attention(peer, name):
    assert max(run_trial(peer, small(name, "cuda", dtype=torch.float16))["errors"].values()) < 1e-2


def test_the_softmax_of_the_paddle_recipe_compiles():
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
    _, program = nvrtc.nvrtcCreateProgram(paddle.SOFTMAX_SOURCE.read_bytes(), b"staged/softmax.cu", 0, [], [])
    assert nvrtc.nvrtcCompileProgram(program, 0, []) == (0,)


def test_an_engine_gets_every_figure(device):
    problem = small("topk-gqa", device)
    row = run_trial("staged", problem)
    assert (row["status"], row["engine"]) == ("ok", "staged")
    assert min(row["forward_ms"], row["step_ms"], row["never_seen_ms"]) > 0
    assert row["peak_bytes"] >= row["pattern_bytes"] + 2 * sum(t.nbytes for t in (*problem.qkv, problem.grad_out))


def test_a_never_seen_step_plans_again(monkeypatch):
    step, indices = trial._never_seen("auto", small("window"))
    built, original = [], Pattern.__init__
    monkeypatch.setattr(Pattern, "__init__", lambda *args: built.append(original(*args)))
    for _ in range(3):
        step(*indices())
    assert len(built) == 3


@pytest.mark.parametrize("contestant", ["tile", "paddle", "flex", "sdpa-cudnn", "flash"])
def test_gpu_contestants_are_not_applicable_on_the_cpu(contestant):
    with pytest.raises(NotApplicable):
        run_trial(contestant, small("window"))


def test_attention_over_another_pattern_is_wrong(monkeypatch):
    problem, other = small("graph-hubs"), small("graph-hubs")
    other.columns = other.columns.roll(1)
    monkeypatch.setitem(PEERS, "impostor", lambda _: PEERS["scatter"](other))
    assert run_trial("impostor", problem)["status"] == "wrong"


def test_floors_and_budget():
    full = Problem.from_pattern(patterns.full(10), Layout(1, 4, 8, kv_heads=2, dtype=torch.float32), "cpu")
    facts = limits.describe_problem(full, {"copy_gb_per_s": 1, "matmul_tflop_per_s": 1})
    assert facts["entries"] == 400
    assert facts["budget_bytes"] == 4 * 1280 + 4 * 640 + 2 * 444
    assert facts["step_floor"] == {"ms": 0.01024, "bound": "bytes", "bytes": 10240, "flops": 400 * 8 * 12}


def test_a_contestant_that_raises_loses_only_its_row(settings, monkeypatch):
    monkeypatch.setitem(PEERS, "scatter", lambda problem: 1 / 0)
    runner._run_remaining(settings)
    failed, auto = json.loads(settings.path.read_text())["rows"]
    assert (failed["status"], failed["note"], auto["status"]) == ("failed", "ZeroDivisionError: division by zero", "ok")


def test_a_contestant_that_kills_its_process_loses_only_its_row(settings, monkeypatch):
    def in_child(function, *arguments):
        try:
            function(*arguments)
        except SystemExit:
            return False
        return True

    monkeypatch.setattr(runner, "_in_child", in_child)
    monkeypatch.setitem(PEERS, "scatter", lambda problem: sys.exit(1))
    failed, auto = runner.run(settings)["rows"]
    assert (failed["status"], failed["note"], auto["status"]) == ("failed", "its process died", "ok")


def test_the_fastest_peer_is_right_and_no_specialist():
    steps = {"auto": 2, "tile": 1, "flex": 8, "paddle": 12, "flash": 3, "pyg": 4}
    rows = [
        {"problem": problem, "contestant": name, "engine": "tile", "forward_ms": 1, "step_ms": ms}
        | {"status": "wrong" if (problem, name) == ("a", "pyg") else "ok", "errors": {"out": 1}}
        for problem in "ab"
        for name, ms in steps.items()
    ]
    machine = {"name": "card", "threads": 1, "torch": "2", "copy_gb_per_s": 1, "matmul_tflop_per_s": 1}
    results = {"machine": machine, "problems": {"a": {}, "b": {}}, "rows": rows}
    assert [(s.speedup, s.specialist["step_ms"]) for s in report.standings(results)] == [(4, 3), (2, 3)]
    text = report.markdown(results)
    assert "on these 2: 2.83×" in text and "pyg on a: WRONG" in text


def test_each_condition_has_its_own_fastest_peer():
    times = {"auto": (2, 4, 5), "flex": (8, 12, 20), "paddle": (10, 16, 10), "flash": (1, 1, 1)}
    rows = [
        {"problem": "a", "contestant": name, "status": "ok"}
        | dict(zip(("step_ms", "sustained_step_ms", "threaded_step_ms"), ms))
        for name, ms in times.items()
    ]
    (standing,) = report.standings({"problems": {"a": {}}, "rows": rows})
    assert (standing.speedup, standing.speedups_when) == (4, {"sustained": 3, "threaded": 2})


def test_from_a_file_to_json_tables_and_a_chart(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    file, results, chart = (os.fspath(tmp_path / name) for name in ("wide.npz", "results.json", "chart.png"))
    Pattern.from_dense(torch.rand(2, 2, 30, 50) < 0.2).save(file)
    options = ["--device", "cpu", "--seconds", "0", "--heads", "4", "--kv-heads", "2", "--dim", "8"]
    assert benchmark.main(["--files", file, "--json", results, *options]) == 0
    tables = capsys.readouterr().out
    assert "wide.npz" in tables and "auto: staged" in tables and "Geometric mean" in tables
    assert benchmark.main(["--report", results, "--chart", chart]) == 0
    assert capsys.readouterr().out == tables
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--workloads", "none"], "nothing to run"),
        (["--size", "0"], "--size must be positive"),
        (["--kv-heads", "3"], "must divide"),
        (["--files", "absent.npz"], "absent.npz"),
        (["--report", __file__], "holds no results"),
    ],
)
def test_bad_options_are_refused(options, message, capsys):
    with pytest.raises(SystemExit) as stop:
        benchmark.main(options)
    assert stop.value.code == 2 and message in capsys.readouterr().err
