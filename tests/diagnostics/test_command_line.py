"""`python -m csr_attention`."""

import inspect
import re
import subprocess
import sys
from pathlib import Path

import numpy
import pytest
import torch
from compact_samples import is_compact

import csr_attention.__main__ as command
from csr_attention import Pattern, patterns, sparse_attention
from csr_attention.diagnostics import demo


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(demo, "SECONDS_PER_MEDIAN", 0)


@pytest.fixture
def file(tmp_path):
    numpy.savez(tmp_path / "small.npz", offset=[0, 2, 2, 5], columns=[0, 1, 0, 1, 2])
    return str(tmp_path / "small.npz")


def refusal(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        command.main([*arguments, "--device", "cpu"])
    assert stop.value.code == 2
    return capsys.readouterr().err


def test_a_file_gets_statistics_engine_error_time_and_memory(file, device, capsys):
    assert command.main([file, "--device", device]) == 0
    out = capsys.readouterr().out
    assert "nnz=5" in out
    assert re.search(r"^engine: (staged|gather|tile) \(.+\)$", out, re.M)
    assert re.search(r"^error: +out \S+, dq \S+, dk \S+, dv \S+ .*3 rows", out, re.M)
    for name in ("sparse_attention", "dense, masked"):
        assert re.search(rf"^{name}( +[\d,.]+){{3}}$", out, re.M)


def test_a_compact_pattern_is_not_spelled_out(monkeypatch):
    pattern = patterns.window(600, 99)
    monkeypatch.setattr(Pattern, "load", lambda path: pattern)
    assert command.main(["window.npz", "--device", "cpu", "--engine", "chunked", "--heads", "1", "--dim", "8"]) == 0
    assert is_compact(pattern)


def test_the_default_is_a_long_document(device, capsys):
    assert command.main(["--device", device, "--heads", "1", "--dim", "16"]) == 0
    assert re.match(r"A document of [\d,]+ tokens", capsys.readouterr().out)


def test_it_runs_as_a_module_and_refuses_without_a_traceback(tmp_path):
    arguments = [sys.executable, "-m", "csr_attention", tmp_path / "absent.npz"]
    done = subprocess.run(arguments, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 2
    assert "absent.npz" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.gpu
def test_a_first_run_on_a_gpu_warns_of_nothing(file):
    arguments = [sys.executable, "-m", "csr_attention", file]
    done = subprocess.run(arguments, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_heads_follow_a_rectangular_pattern_of_several(tmp_path, capsys):
    path = str(tmp_path / "heads.npz")
    Pattern.from_dense(torch.rand(2, 3, 9, 14) < 0.4).save(path)
    assert command.main([path, "--device", "cpu"]) == 0
    assert "9 heads" in capsys.readouterr().out
    assert "multiple of the pattern's 3 heads" in refusal(capsys, path, "--heads", "4")


def test_dense_attention_is_left_out_where_it_does_not_fit(tmp_path, capsys):
    patterns.window(100_000, 1).save(tmp_path / "long.npz")
    assert command.main([str(tmp_path / "long.npz"), "--device", "cpu", "--heads", "1", "--dim", "2"]) == 0
    assert "left out: 100,000 x 100,000" in capsys.readouterr().out


def test_plot(file, tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")
    monkeypatch.chdir(tmp_path)
    assert command.main(["--plot", file, "--device", "cpu"]) == 0
    assert (tmp_path / "pattern.png").read_bytes().startswith(b"\x89PNG")
    assert command.main([file, "--plot-file", "other.svg", "--device", "cpu"]) == 0
    assert "<svg" in (tmp_path / "other.svg").read_text()


def test_a_wrong_result_is_reported(file, monkeypatch, capsys):
    monkeypatch.setattr(demo, "sparse_attention", lambda *args, **kwargs: 1.01 * sparse_attention(*args, **kwargs))
    assert command.main([file, "--device", "cpu"]) == 1
    assert "WRONG" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"offset": [0, 2, 1], "columns": [0, 1]}, "offset"),
        ({"offset": [0, 1, 2], "columns": [0, -4]}, "columns"),
        ({"offset": [0, 1, 2], "columns": [0.5, 1.0]}, "columns"),
        ({"offset": [0, 0, 0], "columns": numpy.zeros(0, int)}, "no entries"),
        ({"weights": [1]}, "offset"),
    ],
)
def test_bad_files_are_refused(arrays, message, tmp_path, capsys):
    numpy.savez(tmp_path / "bad.npz", **arrays)
    assert message in refusal(capsys, str(tmp_path / "bad.npz"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--dim", "0"], "--dim must be at least 1"),
        (["--engine", "tile"], "cannot serve"),
        (["--dim", str(2**50)], "out of memory"),
    ],
)
def test_bad_options_are_refused(options, message, file, capsys):
    assert message in refusal(capsys, file, *options)


def test_every_option_of_load_is_a_flag(tmp_path, capsys):
    assert set(command.LOAD_OPTIONS) == set(inspect.signature(Pattern.load).parameters) - {"path"}
    (path := tmp_path / "edges.csv").write_text("time,a,b\n7,1,2\n8,2,3\n")
    assert "such as --source 0 --target 1" in refusal(capsys, str(path))
    flags = "--source a --target 2 --symmetric --first-index 1 --num-queries 4 --num-keys 4 --device cpu"
    assert command.main([str(path), *flags.split()]) == 0
    assert "shape=(1, 1, 4, 4), nnz=4" in capsys.readouterr().out
    assert "applies to matrices" in refusal(capsys, str(path), *flags.split(), "--drop-zeros")
    assert "--first-index applies to a PATTERN_FILE" in refusal(capsys, "--first-index", "0")


def test_a_warning_names_the_flag(tmp_path, capsys):
    (path := tmp_path / "edges.csv").write_text("row,col\n1,0\n")
    assert command.main([str(path), "--device", "cpu"]) == 0
    assert re.match("warning: .*--source", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("text", "flags", "shape", "is_noted"),
    [
        ("35\t1155073\n35\t40\n40\t103482\n", [], (4, 4), True),
        ("% bip\n1 2000000\n2 5\n3 5\n", [], (2, 3), True),
        ("0 1\n1 99\n", [], (100, 100), True),
        ("0 1\n1 99\n", ["--num-queries", "100"], (100, 100), False),
        ("1 0\n2 0\n3 0\n", [], (4, 4), False),
    ],
)
def test_sparse_ids_are_noted_first(text, flags, shape, is_noted, tmp_path, capsys):
    (path := tmp_path / "edges").write_text(text)
    assert command.main([str(path), "--device", "cpu", *flags]) == 0
    out = capsys.readouterr().out
    assert out.startswith("note:   most rows are empty, because the ids are sparse") == is_noted
    assert f"shape={(1, 1, *shape)}" in out
