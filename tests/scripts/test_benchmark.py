"""The benchmark's commands, runner and report."""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import benchmark
import benchmark_compat
import benchmark_pyg
import pytest
import torch
from bench import report, results, runner
from bench.cases import workloads
from bench.peers import pytorch, require

from csr_attention import Pattern
from csr_attention.compat import deepspeed

TINY = ["--device", "cpu", "--size", "1e-6", "--seconds", "0"]
GRAPH = ["--workloads", "graph-small", "--engines", "auto", "--peers", "scatter", "sdpa-cpu"]


@pytest.fixture(autouse=True)
def in_this_process(monkeypatch):
    def in_child(function, plan):
        try:
            function(plan)
        except SystemExit:
            return False
        return True

    monkeypatch.setattr(runner, "_in_child", in_child)


@pytest.fixture
def run(tmp_path):
    def run(*options, script=benchmark):
        status = script.main([*TINY, *options, "--json", str(tmp_path / "results.json")])
        return status, json.loads((tmp_path / "results.json").read_text())["rows"]

    return run


def results_of(steps, yardstick=None, wrong=(), **changes):
    rows = [
        {"problem": case, "contestant": name, "step_ms": ms, "errors": {"out": 1}}
        | {"status": "wrong" if (case, name) in wrong else "ok"}
        for case in "ab"
        for name, ms in steps.items()
    ]
    problems = {case: {"group": "jobs", "yardstick": yardstick} for case in "ab"}
    machine = {"name": "card", "threads": 1, "torch": "2"}
    return {"method": results.METHOD, "size": 1, "machine": machine, "problems": problems, "rows": rows} | changes


@pytest.mark.parametrize(
    ("trouble", "status", "note"),
    [
        (lambda problem: 1 / 0, "failed", "ZeroDivisionError: division by zero"),
        (lambda problem: sys.exit(1), "failed", "it crashed or timed out"),
        (lambda problem: require("absent_peer", "absent-peer"), "missing", "`pip install absent-peer`"),
    ],
)
def test_a_peer_in_trouble_loses_only_its_row(run, trouble, status, note, monkeypatch, capsys):
    monkeypatch.setattr(pytorch, "scatter", trouble)
    exit_status, rows = run(*GRAPH)
    assert exit_status == 0 and [row["status"] for row in rows] == ["ok", status, "ok"]
    assert note in capsys.readouterr().out


def test_a_wrong_result_of_ours_fails_the_run(run, monkeypatch, capsys):
    monkeypatch.setattr(workloads, "Pattern", lambda offset, columns, keys: Pattern(offset, columns.roll(1), keys))
    assert run(*GRAPH)[0] == 1 and "auto on graph-small: WRONG" in capsys.readouterr().out


def test_gpu_contestants_are_not_applicable_on_the_cpu(run):
    status, rows = run("--workloads", "graph-small", "--engines", "tile", "--peers", "paddle", "flex")
    assert status == 0 and [row["status"] for row in rows] == ["not applicable"] * 3


def test_quick_times_only_our_side(run):
    assert [row["contestant"] for row in run("--cases", "graph-small", "--quick")[1]] == ["auto", "new"]


def test_a_full_gpu_does_not_stop_compiling_ahead(run, monkeypatch, capsys):
    failures, make = [torch.OutOfMemoryError("out of memory")], runner.Trials.make

    def crowded(trials, name):
        if failures:
            raise failures.pop()
        return make(trials, name)

    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(runner, "ProcessPoolExecutor", lambda workers, context: ThreadPoolExecutor(workers))
    monkeypatch.setattr(runner.time, "sleep", lambda seconds: None)
    monkeypatch.setattr(runner.Trials, "make", crowded)
    assert run(*GRAPH, "--precompile", "1")[0] == 0
    assert "not compiled" not in capsys.readouterr().err


def test_tolokers_comes_from_the_data_folder(run, tmp_path):
    options = "--cases", "tolokers", "--engines", "auto", "--quick"
    assert "--data" in run(*options)[1][0]["note"]
    Pattern.from_dense(torch.rand(30, 30) < 0.1).save(tmp_path / "tolokers.npz")
    assert run(*options, "--data", str(tmp_path))[1][0]["status"] == "ok"


def test_the_compat_script_runs_the_block_cases(run, monkeypatch):
    monkeypatch.setattr(runner.Trials, "run", lambda trials, *_: {"status": "missing", "tokens": trials.setup.tokens})
    rows = run("--tokens", "512", script=benchmark_compat)[1]
    assert {"triton-2x16x64", "bigbird-128"} <= {row["problem"] for row in rows} and rows[0]["tokens"] == 512


def test_a_wrong_block_operator_is_found(run, monkeypatch):
    monkeypatch.setattr(deepspeed.Softmax, "__call__", lambda self, x, scale: x)
    assert run("--cases", "deepspeed-1x8x64", "--quick")[1][0]["status"] == "wrong"


def test_the_pyg_script_runs_the_layer_cases(run):
    pytest.importorskip("torch_geometric")
    status, rows = run("--workloads", "graph-small", "--edge-dims", "3", "--engines", "staged", script=benchmark_pyg)
    found = [(row["problem"], row["contestant"], row["status"]) for row in rows]
    assert status == 0 and found == [("conv-graph-small-3", name, "ok") for name in ("staged", "pyg")]


def test_the_yardstick_is_the_fastest_right_peer_that_is_no_specialist():
    found = results_of({"auto": 2, "tile": 1, "flex": 8, "paddle": 12, "flash": 3, "pyg": 4}, wrong=[("a", "pyg")])
    standings = report.standings(found, "ab")
    assert [(s.speedup(s.yardstick), s.speedup(s.specialist)) for s in standings] == [(4, 1.5), (2, 1.5)]
    text = report.markdown(found)
    assert "on these 2: 2.83×, or 1.50×" in text and "pyg on a: WRONG" in text


def test_a_job_names_its_yardstick():
    (s,) = report.standings(results_of({"auto": 2, "flex": 1, "flash": 3, "fla": 4}, yardstick="flash"), "a")
    assert (s.yardstick["contestant"], s.specialist["contestant"]) == ("flash", "fla")


def test_the_chart_names_the_fastest_right_peer_and_has_no_background(tmp_path):
    pytest.importorskip("matplotlib")
    found = results_of({"auto": 2, "flex": 8, "fla": 3, "pyg": 1}, wrong=[("a", "pyg")], yardstick="flex")
    results.save(found, tmp_path / "json")
    assert benchmark.main(["--report", str(tmp_path / "json"), "--chart", str(tmp_path / "chart.svg")]) == 0
    text = (tmp_path / "chart.svg").read_text("utf-8")
    assert ">1.50× fla<" in text and ">0.50× pyg<" in text and "flex" not in text and "#ffffff" not in text


def test_runs_merge_to_the_median_and_hide_no_wrong_result():
    runs = [results_of({"auto": ms}) for ms in (9, 1)] + [results_of({"auto": 2, "flex": 5}, wrong=[("b", "auto")])]
    runs[0]["rows"].append({"problem": "a", "contestant": "flex", "status": "failed"})
    rows = {(row["problem"], row["contestant"]): row for row in results.merge(runs)["rows"]}
    assert (rows["a", "auto"]["step_ms"], rows["a", "flex"]["step_ms"], rows["b", "auto"]["status"]) == (2, 5, "wrong")
    with pytest.raises(ValueError, match="do not belong together"):
        results.merge([*runs, results_of({"auto": 1}, size=10)])


def test_a_baseline_gives_the_change(tmp_path, capsys):
    for name, ms in (("new", 2.1), ("old", 2)):
        results.save(results_of({"auto": ms}), tmp_path / name)
    assert benchmark.main(["--report", str(tmp_path / "new"), "--baseline", str(tmp_path / "old")]) == 0
    assert "| a | auto | 2.10 | 2.00 | +5.0% |" in capsys.readouterr().out


def test_results_of_the_first_release_still_open(tmp_path, capsys):
    earlier = results_of({"auto": 2, "flex": 8}, problems={"a": {"entries": 1}, "b": {"entries": 1}})
    del earlier["method"]
    results.save(earlier, tmp_path / "earlier.json")
    assert benchmark.main(["--report", str(tmp_path / "earlier.json")]) == 0
    text = capsys.readouterr().out
    assert "from rest" in text and "4.00×" in text


def test_from_a_file_to_json_tables_and_a_chart(tmp_path, capsys, monkeypatch):
    pytest.importorskip("matplotlib")
    file, found, chart = (os.fspath(tmp_path / name) for name in ("wide.npz", "results.json", "chart.png"))
    Pattern.from_dense(torch.rand(2, 2, 30, 50) < 0.2).save(file)
    options = ["--files", file, "--json", found, "--heads", "4", "--kv-heads", "2", "--dim", "8", "--peers", "sdpa-cpu"]
    monkeypatch.undo()  # this one runs in a real child
    assert benchmark.main([*TINY, *options]) == 0
    tables = capsys.readouterr().out
    assert "| wide.npz |" in tables and "Geometric mean" in tables
    assert benchmark.main(["--report", found, "--chart", chart]) == 0
    assert capsys.readouterr().out == tables
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--workloads", "none"], "nothing to run"),
        (["--cases", "windows"], "no case or group called windows"),
        (["--size", "0"], "--size must be positive"),
        (["--tokens", "400"], "multiple of 128"),
        (["--edge-dims", "-1"], "at least 0"),
        (["--kv-heads", "3"], "must divide"),
        (["--files", "absent.npz"], "absent.npz"),
        (["--report", __file__], "holds no results"),
    ],
)
def test_bad_options_are_refused(options, message, capsys):
    with pytest.raises(SystemExit) as stop:
        benchmark.main(options)
    assert stop.value.code == 2 and message in capsys.readouterr().err
