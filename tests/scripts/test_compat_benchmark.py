import json

import benchmark_compat
import pytest
import torch
from block_reference import element_mask
from torch.nn.attention.flex_attention import create_mask

from csr_attention.compat.deepspeed import BigBirdSparsityConfig


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(benchmark_compat, "describe_machine", lambda _: {"name": "CPU", "torch": torch.__version__})
    monkeypatch.setattr(benchmark_compat, "LAYOUTS", [("Fixed", 16), ("BigBird", 128)])
    path = tmp_path / "results.json"
    arguments = ["--device=cpu", "--tokens=384", "--seconds=0", f"--json={path}"]
    return lambda: (benchmark_compat.main(arguments), json.loads(path.read_text()))


def test_a_small_run_checks_and_reports_everything(run, capsys):
    status, results = run()
    assert status == 0 and [row["contestant"] for row in results["steps"]] == ["triton", "deepspeed", "dense"]
    assert [row["status"] for row in results["steps"] + results["modules"]] == ["ok"] * 5
    assert "BigBird, block 128" in capsys.readouterr().out


def test_a_wrong_result_fails_the_run(run, monkeypatch, capsys):
    monkeypatch.setattr(benchmark_compat.deepspeed.Softmax, "__call__", lambda self, x, scale: x)
    assert run()[0] == 1 and "deepspeed is wrong" in capsys.readouterr().out


@pytest.mark.parametrize("block", [16, 128])
@pytest.mark.parametrize("flex_block", benchmark_compat.FLEX_BLOCKS, ids=str)
def test_flex_is_given_exactly_the_layout(flex_block, block):
    layout = BigBirdSparsityConfig(1, block).make_layout(768)[0]
    mask, expected = benchmark_compat.flex_mask(layout, block, flex_block), element_mask(layout, block)
    tiles = expected.unflatten(1, (-1, flex_block[1])).unflatten(0, (-1, flex_block[0]))
    assert mask.seq_lengths == (768, 768) and torch.equal(mask.to_dense()[0, 0].bool(), tiles.any((1, 3)))
    assert torch.equal(mask.full_kv_num_blocks[0, 0].long(), tiles.all((1, 3)).sum(1))
    assert torch.equal(create_mask(mask.mask_mod, 1, 1, 768, 768, "cpu")[0, 0], expected)
