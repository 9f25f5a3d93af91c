"""Cutting a pattern into shards, counting their traffic, and the two scripts."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from problems import make_counts, to_csr
from ranks import LOOPBACK, TIMEOUT

from csr_attention import Pattern, patterns
from csr_attention.distributed import split_pattern, traffic

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("name", ["causal", "ragged", "hubs", "repeats", "empty"])
@pytest.mark.parametrize("ranks", [1, 3, 70])
def test_shards_are_balanced_and_their_traffic_matches_a_dense_count(name, ranks):
    counts = make_counts(name, 50, 50, 2, 3)
    shards = split_pattern(Pattern(*to_csr(counts, shuffle=True, spare=3, padding=49)), ranks)
    assert len(shards) == ranks
    assert torch.equal(torch.cat([shard.to_dense() for shard in shards], dim=2), counts > 0)
    assert all(abs(shard.nnz - counts.sum() / ranks) <= counts.sum((0, 1, 3)).max() for shard in shards)

    owner = torch.arange(ranks).repeat_interleave(torch.tensor([shard.shape[2] for shard in shards]))
    needs = torch.stack([counts[:, :, owner == r].flatten(0, 2).any(0) & (owner != r) for r in range(ranks)])
    report = traffic(shards, 10)
    assert report.received == (10 * needs.sum(1)).tolist()
    assert report.sent == [10 * int(needs[:, owner == r].sum()) for r in range(ranks)]
    assert report.all_gather == [10 * int((owner == r).sum()) * (ranks - 1) for r in range(ranks)]


def test_cuts_follow_entries_and_not_rows(device):
    assert [shard.shape[2] for shard in split_pattern(patterns.causal(100).to(device), 4)] == [50, 21, 16, 13]
    empty = Pattern(torch.zeros(9, dtype=torch.int32), torch.zeros(0, dtype=torch.int32)).to(device)
    assert [shard.shape[2] for shard in split_pattern(empty, 4)] == [2, 2, 2, 2]


def test_keys_may_be_cut_elsewhere_than_rows(device):
    report = traffic(split_pattern(patterns.full(10).to(device)[:4], 2), 1, num_local_keys=[7, 3])
    assert report == ([7, 3], [3, 7], [7, 3]) and report.fraction == 1


def test_bad_arguments():
    pattern = patterns.full(4)
    shards = split_pattern(pattern, 2)
    for error, message, call in [
        (TypeError, "pattern must be a Pattern", lambda: split_pattern(pattern.offset, 2)),
        (ValueError, "ranks must be at least 1", lambda: split_pattern(pattern, 0)),
        (TypeError, "ranks must be an integer", lambda: split_pattern(pattern, 1.5)),
        (TypeError, "shards must be a list", lambda: traffic(pattern, 8)),
        (ValueError, "bytes_per_key must be between", lambda: traffic(shards, -1)),
        (ValueError, "num_local_keys must have a count for each", lambda: traffic(shards, 8, num_local_keys=[4])),
        (ValueError, r"number of keys, \[4\]; got \[2\]", lambda: traffic(shards[:1], 8)),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_the_full_size_window_moves_under_five_percent_of_an_all_gather():
    report = traffic(split_pattern(patterns.window(32_768, 1023), 8), 1)
    assert report.sent == [1023] * 7 + [0] and report.fraction < 0.05


def run(*arguments, **environment):
    command = [sys.executable, *map(str, arguments)]
    environment = {**os.environ, "OMP_NUM_THREADS": "1", **environment}
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=TIMEOUT)


def test_the_traffic_script_gives_the_documented_figures(tmp_path, monkeypatch, capsys):
    oblong = patterns.full(10)[:4]
    oblong.save(tmp_path / "oblong.npz")
    arguments = ["mesh-knn", str(tmp_path / "oblong.npz"), "--ranks=8", "--bytes-per-key=1000000"]
    monkeypatch.setattr(sys, "argv", ["traffic.py", *arguments])
    runpy.run_path(str(ROOT / "scripts/traffic.py"), run_name="__main__")
    mesh, file = capsys.readouterr().out.splitlines()[2:]
    assert mesh in (ROOT / "docs/distributed.md").read_text().splitlines()
    assert float(re.search(r"([\d.]+)%", mesh)[1]) < 5
    assert file.startswith("| oblong.npz | 8 |") and "| 8.75 |" in file  # 10 keys to 7 ranks each, over 8 ranks


def test_the_example_trains_under_torchrun(tmp_path):
    result = run(
        "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1",
        "--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={tmp_path}/agents",
        "scripts/train_sharded.py", "--tokens=1001", "--steps=30", f"--init-method=file://{tmp_path}/ranks",
        **LOOPBACK, TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1", CUDA_VISIBLE_DEVICES="",
    )  # fmt: skip
    assert result.returncode == 0, result.stderr
    assert "rows=range(500, 1001), keys=range(500, 1001), sends=16, receives=16" in result.stdout
    errors = [float(error) for error in re.findall(r"mean squared error (\S+)", result.stdout)]
    assert errors[0] > 0.3 and errors[-1] < 0.1  # a token's own noisy sample allows no better than about 1/3
