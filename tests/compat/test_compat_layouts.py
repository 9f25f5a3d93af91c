"""DeepSpeed's sparsity configs and xFormers' attention patterns."""

import random

import pytest
import torch
from block_reference import golden_cases, ragged_layout, to_blocks

from csr_attention.compat import deepspeed as ds
from csr_attention.compat.xformers import attention_patterns as xf
from csr_attention.compat.xformers import sparsity_config as xformers_configs


@pytest.mark.parametrize("case, expected", golden_cases("deepspeed_layouts.npz"))
def test_golden_layouts(case, expected):
    configs = [getattr(ds, case["cls"])(**case["kwargs"])]
    if hasattr(xformers_configs, case["cls"]):
        renamed = {"block_size" if name == "block" else name: value for name, value in case["kwargs"].items()}
        configs.append(getattr(xformers_configs, case["cls"])(**renamed))
        assert configs[1].block_size == configs[0].block
    for config in configs:
        random.seed(case["seed"])
        torch.testing.assert_close(config.make_layout(case["seq_len"]), expected.long())
    assert all(getattr(configs[0], name) == value for name, value in case["kwargs"].items())


@pytest.mark.parametrize("case, expected", golden_cases("xformers_patterns.npz"))
def test_golden_patterns(case, expected):
    args = [
        torch.tensor(a["tensor"], dtype=getattr(torch, a["dtype"])) if isinstance(a, dict) else a for a in case["args"]
    ]
    torch.testing.assert_close(getattr(xf, case["fn"])(*args, **case["kwargs"]), expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    "config, picture",
    [
        (ds.DenseSparsityConfig(1), "11 11"),
        (ds.FixedSparsityConfig(1, num_local_blocks=2), "11011 11011 01111 01111 01011"),
        (ds.FixedSparsityConfig(1, num_local_blocks=2, attention="unidirectional"), "1000 1100 0110 0111"),
        (ds.VariableSparsityConfig(1, local_window_blocks=[1, 2], global_block_indices=[-1]), "1001 0111 0111 0001"),
        (ds.BigBirdSparsityConfig(1, num_random_blocks=0), "11111 11100 11110 10111 10011"),
        (ds.BSLongformerSparsityConfig(1, num_sliding_window_blocks=1, global_block_indices=[1]), "110 111 011"),
        (ds.LocalSlidingWindowSparsityConfig(1), "100 110 011"),
    ],
)
def test_small_layouts(config, picture):
    rows = [[int(digit) for digit in row] for row in picture.split()]
    assert config.make_layout(16 * len(rows)).tolist() == [rows]


def test_a_subclass_can_use_the_base_methods():
    class Diagonal(ds.SparsityConfig):
        def make_layout(self, seq_len):
            layout = self.setup_layout(seq_len)
            layout[0].fill_diagonal_(1)
            return self.check_and_propagate_first_head_layout(layout)

    assert Diagonal(2).make_layout(32).tolist() == [[[1, 0], [0, 1]]] * 2


def test_random_patterns(monkeypatch):
    state = torch.get_rng_state()
    mask = xf.random_pattern(20, 0.7)
    torch.set_rng_state(state)
    assert torch.equal(mask, torch.rand(20, 20) > 0.7)

    weights = torch.rand(20, 20).tril()
    for limit in (2**24, 10):
        monkeypatch.setattr(xf, "MOST_CATEGORIES", limit)
        mask = xf.random_pattern_from_probability_matrix(weights, 50)
        assert mask.dtype == torch.bool and mask.sum() == 50 and not mask.triu(1).any()


def test_between_masks_layouts_and_blocks(device):
    layout, x = ragged_layout().to(device), torch.randn(2, 2, 48, 64, device=device)
    assert torch.equal(xf.pattern_to_layout(xf.layout_to_pattern(layout, 16), 16), layout)
    assert torch.equal(xf.block_sparsify_tensor(x, layout, 16), to_blocks(x, layout, 16))


def test_quick_bigbird_layout_is_the_default_config():
    random.seed(1)
    layout = xf.quick_bigbird_layout(2, 32, 320)
    random.seed(1)
    assert torch.equal(layout, ds.BigBirdSparsityConfig(2, 32).make_layout(320))


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: ds.DenseSparsityConfig(1).make_layout(20), "multiple of the block size"),
        (lambda: ds.FixedSparsityConfig(1, num_global_blocks=3), "must divide"),
        (lambda: ds.FixedSparsityConfig(2, num_different_global_patterns=2), "different_layout_per_head"),
        (lambda: ds.FixedSparsityConfig(8, 16, True, num_different_global_patterns=5), "at most"),
        (lambda: ds.FixedSparsityConfig(1, attention="unidirectional", horizontal_global_attention=True), "horizontal"),
        (lambda: ds.VariableSparsityConfig(1, global_block_end_indices=[1, 2]), "global_block_end_indices"),
        (lambda: ds.VariableSparsityConfig(1, local_window_blocks=[]), "local_window_blocks"),
        (lambda: ds.VariableSparsityConfig(1, num_random_blocks=3).make_layout(32), "num_random_blocks"),
        (lambda: ds.BigBirdSparsityConfig(1, 16, False, 2, attention="unidirectional").make_layout(64), "0 or 1"),
        (lambda: ds.BigBirdSparsityConfig(1, num_global_blocks=5).make_layout(64), "num_global_blocks"),
        (lambda: ds.BSLongformerSparsityConfig(1, global_block_end_indices=[0]), "global_block_end_indices"),
        (lambda: ds.BSLongformerSparsityConfig(1, global_block_indices=[-9]).make_layout(64), "global_block_indices"),
        (lambda: ds.LocalSlidingWindowSparsityConfig(1).make_layout(32), "num_sliding_window_blocks"),
        (lambda: xf.local_1d_pattern(8, 4), "odd"),
        (lambda: xf.swin_attention_pattern(8, 9, 4), "must divide"),
        (lambda: xf.swin_attention_pattern(8, 8, 4, 4), "shift_size"),
        (lambda: xf.random_pattern(8, 1.0), "sparsity"),
        (lambda: xf.random_pattern_from_probability_matrix(torch.eye(3), 4), "only 3 nonzero"),
        (lambda: xf.pattern_to_layout(torch.ones(8, 9), 4), "whole blocks"),
        (lambda: xf.block_sparsify_tensor(torch.ones(1, 1, 8, 8), torch.ones(1, 2, 2), 16), "x must be"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_unknown_attention_and_the_bare_base_class():
    with pytest.raises(NotImplementedError, match="attention must be"):
        ds.BigBirdSparsityConfig(1, attention="causal")
    with pytest.raises(NotImplementedError, match="use a subclass"):
        ds.SparsityConfig(1).make_layout(16)
