"""Damaged files and indices give a clear error or the right answer. PATTERN_FUZZ_CASES asks for a longer run."""

import gzip
import io
import os
import random
import re

import numpy as np
import pytest
import torch
from pattern_samples import as_lists, messy

from csr_attention import Pattern, patterns

CASES = int(os.environ.get("PATTERN_FUZZ_CASES", "150"))
HOSTILE = [-1, 0, 1, 2, 5, 2**31 - 1, 2**31, 2**32, 2**32 + 1, -(2**32), 2**63 - 1, -(2**63)]
PIECES = [*b'0123456789 \t\r\n,;|"#%{.-+ed\0\xff']


@pytest.fixture
def load(tmp_path):
    def load(content):
        """The pattern, checked anew, or None for a file that is refused by name."""
        path = tmp_path / "fuzz"
        path.write_bytes(content)
        try:
            pattern = Pattern.load(path)
        except ValueError as error:
            assert str(error).startswith(f"{path}: ")
            return None
        return Pattern(pattern.offset, pattern.columns, pattern.shape[3])

    return load


def damaged(content):
    data = bytearray(content)
    for _ in range(random.randint(1, 3)):
        at = random.randrange(len(data) + 1)
        insert = random.choice([[], [random.choice(PIECES)], [random.randrange(256)], b"%d" % random.choice(HOSTILE)])
        data[at : at + random.choice([0, 1, 1, 1, 4, 9999])] = insert
    return bytes(data)


@pytest.mark.parametrize(
    "make",
    [
        lambda: messy(1, 2, 4, 6).transpose(),
        lambda: patterns.window(40, 20),
        lambda: Pattern.from_edge_index(torch.tensor([[0, 3, 1], [1, 0, 2]]), 4).with_self_loops(),
    ],
    ids=["version-1", "runs", "places"],
)
def test_damaged_archives_are_refused_or_unharmed(load, tmp_path, make):
    pattern = make()
    pattern.save(tmp_path / "whole")
    whole = (tmp_path / "whole").read_bytes()
    for content in (whole, gzip.compress(whole, mtime=0)):
        for _ in range(CASES):
            loaded = load(damaged(content))
            assert loaded is None or loaded.equal(pattern)


@pytest.mark.parametrize("kind", ["csr", "csc", "coo", "bsr", "dia"])
def test_scipy_archives_with_wrong_arrays(load, kind):
    sparse = pytest.importorskip("scipy.sparse")
    matrix = sparse.coo_array(np.tri(4, 6))
    sparse.save_npz(stream := io.BytesIO(), matrix.tobsr((2, 2)) if kind == "bsr" else matrix.asformat(kind))
    whole = dict(np.load(io.BytesIO(stream.getvalue())))
    outcomes = set()
    for _ in range(CASES // 2):
        name = random.choice([name for name in whole if whole[name].ndim])
        array = whole[name].astype(np.int64)
        array.flat[random.randrange(array.size)] = random.choice(HOSTILE)
        array = random.choice([array, array, array, array[1:], array[..., :0], array[None], array / 2])
        np.savez(stream := io.BytesIO(), **whole | {name: array})
        outcomes.add(load(stream.getvalue()) is None)
    assert outcomes == {False, True}


@pytest.mark.parametrize(
    "whole", [b"0,1\n2,1\n3,0\n", b"# note\n0 1 0.5\n2 1 1\n3 0 2\n", b'source;target\n0;1\n"2";1\n3;0\n']
)
@pytest.mark.filterwarnings("ignore:.*source=")
def test_damaged_edge_lists_lose_and_invent_no_plain_edge(load, whole):
    for _ in range(CASES):
        content = damaged(whole)
        if (pattern := load(content)) is None:
            continue
        edges = [tuple(edge) for edge in pattern.to_edge_index().T.tolist()]
        lines = re.split(rb"[\r\n]+", content)
        plain = [found for line in lines if (found := re.fullmatch(rb"(\d+)[,; ](\d+)( [\d.]+)?", line))]
        assert {(int(found[1]), int(found[2])) for found in plain} <= set(edges), content
        assert len(plain) <= len(edges) <= sum(bool(re.search(rb"\d\D+\d", line)) for line in lines), content


@pytest.mark.parametrize(
    "whole",
    [
        b"coordinate real general\n% note\n3 4 3\n1 2 0.5\n3 4 -1e3\n2 2 0\n",
        b"coordinate pattern symmetric\n3 3 2\n2 1\n3 3\n",
        b"array real symmetric\n2 2\n1\n0\n2\n",
    ],
)
def test_damaged_matrix_market(load, whole):
    pytest.importorskip("scipy")
    for _ in range(CASES):
        content = b"%%MatrixMarket matrix " + damaged(whole)
        if (pattern := load(content)) is None:
            continue
        sizes, *lines = (line.split() for line in re.sub(rb"[%#][^\r\n]*", b"", content).splitlines() if line.strip())
        assert pattern.shape[2:] == (int(sizes[0]), int(sizes[1])), content
        if b"coordinate" in content:
            cells = {(int(line[1]) - 1, int(line[0]) - 1) for line in lines}
            cells |= {(i, j) for j, i in cells if b"symmetric" in content}
            assert {tuple(edge) for edge in pattern.to_edge_index().T.tolist()} == cells, content


def test_indices_are_accepted_exactly_when_valid(device):
    for _ in range(CASES):
        keys = random.randrange(5)
        pattern = messy(1, 2, random.randrange(4), keys)
        offset, columns = pattern.offset[0].tolist(), pattern.columns[0].tolist()
        for _ in range(random.randrange(3)):
            if row := random.choice(offset + columns):
                row[random.randrange(len(row))] = random.choice(HOSTILE)
        is_valid = all(
            o[0] == 0 and o == sorted(o) and o[-1] <= len(c) and all(0 <= j < keys for j in c[: o[-1]])
            for o, c in zip(offset, columns)
        )
        tensors = [torch.tensor([x], dtype=torch.int64, device=device) for x in (offset, columns)]
        if is_valid:
            rows = [[c[start:end] for start, end in zip(o, o[1:])] for o, c in zip(offset, columns)]
            assert as_lists(Pattern(*tensors, keys)) == [rows]
        else:
            with pytest.raises(ValueError, match=r"^(offset|columns)\["):
                Pattern(*tensors, keys)
