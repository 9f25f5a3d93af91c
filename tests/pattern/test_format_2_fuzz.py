"""A file of format 2 with wrong arrays is refused by name, or is a sound pattern. PATTERN_FUZZ_CASES asks for more."""

import os
import random

import numpy as np
import pytest
import torch
from compact_samples import assert_well_formed
from reference import attention

from csr_attention import Pattern, patterns, sparse_attention

CASES = int(os.environ.get("PATTERN_FUZZ_CASES", "150"))
HOSTILE = [-1, 0, 1, 2, 3, 5, 40, 41, 2**31 - 1, 2**31, 2**32 + 1, -(2**32), 2**63 - 1, -(2**63)]
SMALL = 100

SAVED = {
    "runs": lambda: patterns.blocks(
        torch.tensor([[[[0, 2], [1, -1], [3, 4]], [[4, 4], [-1, -1], [0, 1]]]]), 8, num_keys=40
    ),
    "transposed runs": lambda: patterns.window(40, 20).transpose(),
    "places": lambda: Pattern.from_edge_index(torch.tensor([[0, 3, 3, 1, 2], [1, 0, 0, 2, 2]]), 4).with_self_loops(),
    "places by head": lambda: patterns.top_k(torch.tensor([[[[2, 0], [1, 1], [-1, 2]], [[0, -1], [-1, -1], [1, 0]]]])),
}


def spoiled(arrays):
    name = random.choice(sorted(arrays))
    array = arrays[name].astype(np.int64)
    flat = array.reshape(-1)
    if flat.size and random.random() < 0.7:
        at = random.randrange(flat.size)
        flat[at] = random.choice([*HOSTILE, max(int(flat[at]), -9) - 1, min(int(flat[at]), 99) + 1])
        return {**arrays, name: flat.reshape(array.shape)}
    if random.random() < 0.2:
        return {key: value for key, value in arrays.items() if key != name}
    line = np.atleast_1d(array)
    return {
        **arrays,
        name: random.choice([line[..., 1:], line[..., :0], line[:0], line[None], line[..., ::-1], line / 2]),
    }


def assert_sound(pattern):
    assert_well_formed(pattern)
    batch, heads, rows, keys = pattern.shape
    if max(pattern.shape) > SMALL:
        return
    query, key = (torch.randn(batch, heads, length, 2, dtype=torch.float64) for length in (rows, keys))
    out = sparse_attention(query, key, key, pattern, engine="chunked")
    checked = Pattern(pattern.offset.clone(), pattern.columns.clone(), keys)
    if out.numel():
        torch.testing.assert_close(out, attention(query, key, key, checked)[0])
    assert pattern.nnz == checked.nnz and torch.equal(pattern.transpose().to_dense(), checked.to_dense().mT)


@pytest.mark.parametrize("kind", SAVED)
def test_wrong_arrays(tmp_path, kind):
    path, refused = tmp_path / "pattern.npz", 0
    SAVED[kind]().save(path)
    whole = dict(np.load(path))
    assert whole["csr_attention_version"] == 2
    for _ in range(CASES):
        arrays = spoiled(whole if random.random() < 0.7 else spoiled(whole))
        np.savez(path, **arrays)
        try:
            pattern = Pattern.load(path)
        except ValueError as error:
            assert str(error).startswith(f"{path}: "), arrays
            refused += 1
            continue
        assert_sound(pattern)
        if {"csr_attention_version", "places"} <= {*arrays} and (edges := int(arrays["num_edges"].flat[0])) < SMALL:
            given = torch.arange(edges).expand(*pattern.shape[:2], -1)
            assert set(pattern.align(given, dim=2, fill=-1).flatten().tolist()) <= set(range(-1, edges))
            assert pattern.unalign(pattern.align(given, dim=2), dim=2).shape == given.shape
    assert 0 < refused < CASES
