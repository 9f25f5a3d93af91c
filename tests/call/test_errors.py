"""Bad arguments raise an error that names them, and leave the package usable."""

import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
from problems import BF16, F32, F64, Variant, make_counts, make_problem
from worked import COLUMNS, EVEN, OFFSET, expect, indices, operands, results, solve

from csr_attention import Pattern, explain, patterns, sparse_attention


@pytest.mark.parametrize(
    "offset, columns, message",
    [
        ((0, 2, 2, 5, 5), COLUMNS, "offset describes 4 rows"),
        ((0, 2, 5), COLUMNS, "offset describes 2 rows"),
        ((0, 2, 1, 5), COLUMNS, r"offset\[0, 0, 2\] is 1"),
        ((0, 2, 2, 6), COLUMNS, r"offset\[0, 0, 3\] is 6"),
        ((1, 2, 2, 5), COLUMNS, "offset must start at 0"),
        ((0, 2**31 - 1, -(2**31), 5), COLUMNS, "offset must never decrease"),
        (OFFSET, (0, 1, 0, 1, 3), r"columns\[0, 0, 4\] is 3"),
        (OFFSET, (0, -1, 0, 1, 2), r"columns\[0, 0, 1\] is -1"),
        ([OFFSET], [COLUMNS], "offset and columns must both be 1-D"),
        ([[OFFSET]] * 2, [[COLUMNS]] * 2, "offset has batch size 2"),
        ([[OFFSET] * 2], [[COLUMNS] * 2], "offset has 2 heads"),
    ],
)
def test_a_wrong_pattern(target, offset, columns, message):
    with pytest.raises(ValueError, match=message):
        solve(target, offset=offset, columns=columns)
    expect(solve(target), **EVEN)


def test_an_int64_column_is_checked_before_it_is_narrowed(target):
    offset, columns = (t.long() for t in indices(target))
    columns[1] += 2**32
    with pytest.raises(ValueError, match="columns"):
        target.attend(*operands(target), offset, columns)


def test_a_pattern_accepted_for_more_keys_is_refused_for_fewer(target):
    offset, columns = indices(target, columns=(0, 1, 0, 1, 3))
    target.attend(*operands(target, k=(1, 2, 3, 4), v=(1, 2, 3, 4)), offset, columns)
    with pytest.raises(ValueError, match="columns"):
        target.attend(*operands(target), offset, columns)
    with pytest.raises(ValueError, match="is for 4 keys"):
        target.attend(*operands(target), Pattern(offset, columns, 4))


def zeros(*shape, dtype=F32):
    return torch.zeros(shape, dtype=dtype)


BAD_ARGUMENTS = [
    ({"query": [[1.0]]}, TypeError, "query must be a tensor"),
    ({"query": zeros(3, 8)}, ValueError, r"query\[None, None\]"),
    ({"key": zeros(4, 3, 8)}, ValueError, r"key\[None\]"),
    ({"value": zeros(1, 2, 4, 3, 8)}, ValueError, "value must be"),
    ({"query": zeros(2, 4, 3, 8, dtype=torch.int64)}, TypeError, "query must be float16"),
    ({"key": zeros(2, 4, 3, 8, dtype=torch.complex64)}, TypeError, "key must be float16"),
    ({"key": zeros(2, 4, 3, 8).to_sparse()}, TypeError, "key must be an ordinary dense"),
    ({"value": zeros(2, 4, 3, 8, dtype=BF16)}, TypeError, "query is torch.float32.*value is torch.bfloat16"),
    ({"key": zeros(2, 4, 3, 7)}, ValueError, "query and key must have the same head dimension"),
    ({"value": zeros(2, 4, 4, 8)}, ValueError, "key and value must have the same length"),
    ({"key": zeros(3, 4, 3, 8)}, ValueError, "batch sizes.*key has 3"),
    ({"key": zeros(2, 2, 3, 8)}, ValueError, "key and value heads"),
    ({"key": zeros(2, 3, 3, 8), "value": zeros(2, 3, 3, 8)}, ValueError, "key has 3 heads"),
    ({"offset": list(OFFSET)}, TypeError, "offset must be a tensor"),
    ({"offset": zeros(4)}, TypeError, "offset must be a dense int32 or int64"),
    ({"offset": zeros(0, dtype=torch.int32)}, ValueError, "offset is empty"),
    ({"columns": zeros(5, dtype=torch.int16)}, TypeError, "columns must be a dense int32 or int64"),
    ({"columns": None}, TypeError, "columns is required"),
    ({"offset": Pattern(torch.tensor(OFFSET), torch.tensor(COLUMNS))}, TypeError, "columns must be left out"),
    ({"key_padding_mask": zeros(3)}, ValueError, "key_padding_mask must be"),
    ({"key_padding_mask": zeros(2, 4)}, ValueError, "key_padding_mask must be"),
    ({"key_padding_mask": zeros(2, 3) - 1e4}, ValueError, "key_padding_mask has negative values.*bias"),
    ({"attn_mask": zeros(4, 3, 3)}, ValueError, "attn_mask must be"),
    ({"attn_mask": zeros(2, 3, 3, 3)}, ValueError, "attn_mask must be"),
    ({"attn_mask": torch.full((3, 3), -torch.inf).triu(1)}, ValueError, "attn_mask has negative values.*bias"),
    ({"attn_mask": True}, TypeError, "attn_mask must be a tensor"),
    ({"bias": zeros(4)}, ValueError, "bias must be"),
    ({"bias": zeros(4, 5)}, ValueError, "bias must be"),
    ({"bias": zeros(2, 4, 3, 3)}, ValueError, "bias must be.*Pattern.gather"),
    ({"bias": zeros(5, dtype=torch.bool)}, TypeError, "bias must be float16"),
    ({"edge_key": zeros(5, 8)}, ValueError, "edge_key must be"),
    ({"edge_value": zeros(2, 4, 5, 7)}, ValueError, "edge_value must be"),
    ({"edge_key": zeros(2, 4, 5, 8, dtype=F64)}, TypeError, "edge_key is torch.float64"),
    ({"scale": torch.tensor(1.0)}, TypeError, "scale must be a Python number"),
    ({"scale": torch.nan}, ValueError, "scale must be finite"),
    ({"dropout_p": 1.5}, ValueError, "dropout_p must be between"),
    ({"dropout_p": -0.1}, ValueError, "dropout_p must be between"),
    ({"dropout_p": None}, TypeError, "dropout_p must be a Python number"),
    ({"query_start": 1}, ValueError, "query_start only has a meaning with is_causal"),
    ({"is_causal": True, "key": zeros(2, 4, 5, 8), "value": zeros(2, 4, 5, 8)}, ValueError, "query_start=2"),
    ({"is_causal": True, "query_start": 1.0}, TypeError, "query_start must be an int"),
    ({"is_causal": True, "query_start": zeros(2)}, TypeError, "query_start must hold integers"),
    ({"is_causal": True, "query_start": zeros(3, dtype=torch.int64)}, ValueError, "query_start must be"),
    ({"engine": "fastest"}, ValueError, "engine must be"),
]


def good_arguments(device):
    arguments = {name: zeros(2, 4, 3, 8) for name in ("query", "key", "value")}
    return moved({**arguments, "offset": torch.tensor(OFFSET), "columns": torch.tensor(COLUMNS)}, device)


def moved(arguments, device):
    return {name: x.to(device) if isinstance(x, torch.Tensor | Pattern) else x for name, x in arguments.items()}


@pytest.mark.parametrize("change, error, message", BAD_ARGUMENTS, ids=[case[2] for case in BAD_ARGUMENTS])
def test_a_bad_argument(device, change, error, message):
    with pytest.raises(error, match=message):
        sparse_attention(**{**good_arguments(device), **moved(change, device)})


ELSEWHERE = {
    "key": zeros(2, 4, 3, 8),
    "value": zeros(2, 4, 3, 8),
    "offset": torch.tensor(OFFSET),
    "columns": torch.tensor(COLUMNS),
    "key_padding_mask": zeros(2, 3),
    "attn_mask": zeros(3, 3),
    "bias": zeros(5),
    "edge_key": zeros(2, 4, 5, 8),
    "edge_value": zeros(2, 4, 5, 8),
    "query_start": torch.tensor([0, 0]),
}


@pytest.mark.parametrize("name", ELSEWHERE)
def test_an_argument_on_another_device(device, name):
    other = "meta" if device == "cpu" else "cpu"
    with pytest.raises(ValueError, match=f"{name} is on {other}.* on {device}"):
        sparse_attention(**{**good_arguments(device), name: ELSEWHERE[name].to(other)}, is_causal=True)


def test_a_pattern_on_another_device(target):
    other = "meta" if target.device == "cpu" else "cpu"
    pattern = Pattern(*indices(target))
    with pytest.raises(ValueError, match=f"pattern.* is on {other}.* on {target.device}"):
        target.attend(*operands(target), pattern.to(other))
    inputs = operands(target)
    expect(results(target.attend(*inputs, pattern, scale=1.0), inputs), **EVEN)


def test_a_floating_mask_of_zeros_warns(target):
    mask = torch.zeros(1, 3, device=target.device)
    with pytest.warns(UserWarning, match="key_padding_mask is all zeros"):
        expect(solve(target, key_padding_mask=mask), out=[0, 0, 0])
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*all zeros")
        expect(solve(target, key_padding_mask=mask.bool()), out=[0, 0, 0])
        expect(solve(target, key_padding_mask=mask + 1e-30), **EVEN)


def test_a_call_too_large_is_refused_before_any_allocation(device):
    arguments = good_arguments(device)
    huge = {name: arguments[name][:1, :1].expand(2**20, 2**20, -1, -1) for name in ("query", "key", "value")}
    with pytest.raises(ValueError, match="too large.*2,000,000,000"):
        sparse_attention(**{**arguments, **huge})


def test_explain_refuses_meta_tensors():
    with pytest.raises(ValueError, match="query is on the meta device"):
        explain(**good_arguments("meta"))


@pytest.mark.parametrize("engine", ["gather", "tile"])
def test_fused_engines_refuse_the_cpu(engine):
    with pytest.raises(ValueError, match=f"{engine}.*CUDA"):
        sparse_attention(**good_arguments("cpu"), engine=engine)


@pytest.mark.engines("gather", "tile")
def test_a_named_engine_refuses_what_it_cannot_serve(target):
    variants = [Variant(F64), Variant(BF16, 1024, 1024)]
    if target.engine == "tile":
        variants += [Variant(F32), Variant(BF16, 320, 320), Variant(BF16, options="edge_key")]
    for variant in variants:
        with pytest.raises(ValueError, match=target.engine):
            target.run(make_problem(variant, make_counts("full", 3, 3), target.device))
    expect(solve(target), **EVEN)


@pytest.mark.parametrize(
    "misuse, error, message",
    [
        (lambda p: p.to(torch.float16), TypeError, "device must be a device"),
        (lambda p: p.to("meta").nnz, ValueError, "on the meta device"),
        (lambda p: p.gather(torch.eye(3).to_sparse()), TypeError, "use dense.to_dense"),
        (lambda p: sparse_attention(*torch.ones(3, 1, 1, 3, 1), p.to_dense()), TypeError, "Pattern.from_dense"),
        (lambda _: patterns.axial((2, 2), axis=1.0), ValueError, "axis must be one of"),
    ],
)
def test_a_misused_pattern(misuse, error, message):
    with pytest.raises(error, match=message):
        misuse(patterns.causal(3))


WARNINGS_AS_ERRORS = """
import warnings, torch
from csr_attention import patterns, sparse_attention

warnings.simplefilter("error")
pattern, x = patterns.causal(3), torch.ones(1, 1, 3, 2, requires_grad=True)
pattern.to_sparse(layout=torch.sparse_csr)
sparse_attention(x, x, x, pattern).sum().backward()
"""


def test_torchs_warnings_about_sparse_tensors_do_not_reach_the_caller():
    command = [sys.executable, "-c", WARNINGS_AS_ERRORS]
    run = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert "Sparse" not in run.stderr and run.returncode == 0, run.stderr
