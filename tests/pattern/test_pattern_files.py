import gzip
import io
import os
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from pattern_samples import as_lists, assert_is, messy

from csr_attention import Pattern, patterns

SHARED = Path(__file__).parents[3] / "shared" / "data"
BANNER = "%%MatrixMarket matrix coordinate real general\n"


@pytest.fixture
def load(tmp_path):
    def load(content, name="pattern", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return Pattern.load(tmp_path / name, **options)

    return load


@pytest.fixture
def sparse():
    return pytest.importorskip("scipy.sparse")


def npz(**arrays):
    np.savez(stream := io.BytesIO(), **arrays)
    return stream.getvalue()


@pytest.mark.parametrize("shape", [(1, 1, 0, 0), (1, 1, 4, 9), (2, 3, 5, 2)])
def test_save_and_load(tmp_path, device, shape):
    pattern = messy(*shape, device)
    for original in (pattern, pattern.transpose()):
        original.save(tmp_path / "no suffix")
        loaded = Pattern.load(tmp_path / "no suffix")
        assert loaded.equal(original)
        assert loaded.columns.shape == original.columns.shape
        assert loaded.order is None if original is pattern else torch.equal(loaded.order, original.order.cpu())
    assert os.listdir(tmp_path) == ["no suffix"]


def test_version_1_stays_readable():
    pattern = Pattern.load(Path(__file__).parents[1] / "data" / "pattern_version_1.npz")
    assert pattern.shape == (1, 2, 3, 2)
    assert as_lists(pattern) == [[[[0], [], [0, 1]], [[], [1], []]]]
    assert pattern.order[pattern.listed].tolist() == [1, 0, 2, 0]


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def fill_the_disk(file, **arrays):
        file.write(b"PK")
        raise OSError("no space left")

    patterns.causal(3).save(tmp_path / "p.npz")
    monkeypatch.setattr(np, "savez", fill_the_disk)
    with pytest.raises(OSError, match="no space"):
        patterns.full(3).save(tmp_path / "p.npz")
    assert Pattern.load(tmp_path / "p.npz").equal(patterns.causal(3))
    assert os.listdir(tmp_path) == ["p.npz"]
    with pytest.raises(FileNotFoundError, match="does not exist"):
        patterns.full(3).save(tmp_path / "missing" / "p.npz")


def test_torch_load_with_weights_only(tmp_path, device):
    pattern = Pattern.from_edge_index(torch.tensor([[1, 0], [1, 0]], device=device), 2, 5)
    torch.save({"pattern": pattern}, tmp_path / "model.pt")
    loaded = torch.load(tmp_path / "model.pt", weights_only=True, map_location="cpu")["pattern"]
    assert loaded.equal(pattern)
    assert (loaded.device.type, loaded.order.tolist()) == ("cpu", [1, 0])


@pytest.mark.parametrize("dtype", ["u1", "<i4", ">i8", "u8"])
def test_bare_npz(load, dtype):
    arrays = {"offset": np.array([0, 2, 3], dtype), "columns": np.array([2, 0, 1], dtype), "notes": np.array([{}])}
    assert as_lists(load(npz(**arrays), num_keys=3)) == [[[[2, 0], [1]]]]
    assert load(gzip.compress(npz(**arrays, num_keys=7))).shape == (1, 1, 2, 7)
    with pytest.raises(ValueError, match="pass num_keys"):
        load(npz(**arrays))


@pytest.mark.parametrize("kind", ["csr", "csc", "coo", "bsr", "dia"])
def test_scipy_npz(load, sparse, kind):
    dense = torch.randn(6, 8) * (torch.rand(6, 8) < 0.3)
    sparse.save_npz(stream := io.BytesIO(), sparse.coo_array(dense.numpy()).asformat(kind))
    assert_is(load(stream.getvalue(), drop_zeros=True), dense != 0)


def test_an_array_header_that_claims_terabytes(load):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<i8", "fortran_order": False, "shape": (10**12,)})
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        archive.writestr("offset.npy", header.getvalue() + bytes(8))
    with pytest.raises(ValueError, match="offset is damaged.*1000000000000.*8 bytes follow"):
        load(stream.getvalue())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "the file is empty"),
        (npz(offset=[0, 1], columns=[0])[:-30], "archive is damaged or cut short"),
        (gzip.compress(b"0 1\n")[:-3], "gzip data is damaged"),
        (npz(csr_attention_version=2), "format version 2.*upgrade"),
        (npz(offset=[0, 1]), "columns is missing"),
        (npz(a=[0, 1], b=[1]), r"holds the arrays \['a', 'b'\].*source="),
        (npz(offset=[0.0, 1.0], columns=[0]), "offset must hold integers"),
        (npz(offset=np.array([0, None]), columns=[0]), "pickled objects"),
        (npz(offset=[0, 2], columns=[0]), "past the end of columns"),
        (npz(format="coo", shape=[10**9, 5], data=[1], row=[0], col=[0]), "1,000,000,000 rows.*only 1 entries"),
        (b"\x93NUMPY\x01\x00", "array is damaged or cut short"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_binary_files(load, content, message):
    with pytest.raises(ValueError, match=f"pattern: .*{message}"):
        load(content)


@pytest.mark.skipif(not SHARED.is_dir(), reason="needs the public data")
@pytest.mark.parametrize(
    ("name", "shape", "nnz", "longest"),
    [
        ("cora.npz", (2708, 2708), 10_556, 168),
        ("mtx/karate.mtx", (34, 34), 156, 17),
        ("mtx/jagmesh7.mtx", (1138, 1138), 7450, 7),
        ("mtx/zenios.mtx", (2873, 2873), 27_191, 47),
        ("mtx/olm1000.mtx", (1000, 1000), 3996, 6),
        ("mtx/west0067_jumbled.mtx", (67, 67), 294, 6),
        ("mtx/lp_afiro.mtx", (27, 51), 102, 10),
        ("mtx/cover.mtx", (7, 7), 12, 3),
        ("mtx/skew_int32.mtx", (6, 6), 20, 4),
    ],
)
def test_public_files(sparse, name, shape, nnz, longest):
    pattern = Pattern.load(SHARED / name)
    assert (pattern.shape[2:], pattern.nnz, pattern.longest_row) == (shape, nnz, longest)
    if "zenios" in name:
        assert Pattern.load(SHARED / name, drop_zeros=True).nnz == 1314


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        (BANNER + "2 3 3\n2 3 1.5\n1 2 0\n2 1 -2e3", [[1], [0, 2]]),
        ("\ufeff\r\n" + BANNER.lower() + "% é\r\n\r\n 2\t2 2 \r\n% x\r\n1 1 +1.D+0 % y\r\n\r\n2 1 NaN\r\n", [[0], [0]]),
        ("%%MatrixMarket matrix coordinate pattern symmetric\n2 2 2\n1 1\n2 1\n", [[0, 1], [0]]),
        ("%%MatrixMarket matrix coordinate complex hermitian\n2 2 1\n2 1 0 1\n", [[1], [0]]),
        ("%%MatrixMarket matrix coordinate integer general\n1 1 2\n1 1 99999999999999999999\n1 1 1\n", [[0]]),
        ("%%MatrixMarket matrix array real general\n2 2\n1\n3\n0\n0\n", [[0], [0]]),
        ("%%MatrixMarket matrix array integer skew-symmetric\n2 2\n4\n", [[1], [0]]),
        (BANNER + "2 2 0\n", [[], []]),
    ],
)
def test_matrix_market(load, sparse, text, rows):
    assert as_lists(load(text)) == as_lists(load(gzip.compress(text.encode()))) == [[rows]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("2 2 1\n1 1 1\n", "line 1 must be a banner"),
        (BANNER.replace("real", "text"), "line 1 .* not a known kind"),
        (BANNER, "ends before"),
        (BANNER + "%\n2 2\n", r"line 3 \('2 2'\) must give"),
        (BANNER + "2 2 2\n1 1 1\n", "line 2 .* promises 2 entries, but 1 follow; the file is cut short"),
        (BANNER + "2 2 1\n1 1 1\n2 2 1\n", "promises 1 entries, but 2 follow"),
        (BANNER + "2 2 99999999999999\n1 1 1\n", "promises 99,999,999,999,999 entries"),
        (BANNER + "1000000000 9 1\n1 1 1\n", "line 2 .* 1,000,000,000 rows.*pass num_queries"),
        (BANNER + "2 2 2\n1 1 +1\n\n1 2.5 1\n", r"line 5 \('1 2.5 1'\) must have the form 'row column value'"),
        (BANNER + "%\n2 2 2\n1 1 1\n% note\n\n3 1 1\n", "line 7.* out of bounds"),
        (BANNER + "2 2 1\n1 0 1\n", "line 3.* start at 1"),
        (BANNER.replace("general", "symmetric") + "2 3 0\n", "not square"),
    ],
)
def test_bad_matrix_market(load, sparse, text, message):
    with pytest.raises(ValueError, match=message):
        load(text, "pattern.mtx")


@pytest.mark.parametrize(
    "content",
    [
        "2,0\n0,1\n2,0\n",
        "2\t0\n0\t1\n2\t0",
        "2;0;0,5\r0;1;1,5\r2;0;\r",
        "  2   0\n\n0 1  # a remark\n2\t0 \n",
        "\ufeffsource,target\r\n2,0\r\n0,1\r\n2,0\r\n,\r\n",
        "Citations, 2024\nexported on 3 May\n\nSource; Target; Year; Note\n2; 0; 1; x\n0; 1; 1;\n2; 0; 1; y\n",
        "My graph of three nodes\npaper,cites,weight\n2,0,1\n0,1,1\n2,0,1\n",
        "Links from one page to another\n2 0\n0 1\n2 0\n",
        "# Nodes: 3 Edges: 3\n# FromNodeId\tToNodeId\n2\t0\n% more\n0\t1\n2\t0\n",
        "# dst src\n0 2\n1 0\n0 2\n",
        ",dst,src\n0,0,2\n1,1,0\n2,0,2\n",
        '"note","from","to"\n"a, #b","2","0"\n"","0","1"\n"c","2","0"\n',
        "2.000000000000000000e+00 0.000000000000000000e+00\n0.0 1.0\n2 0\n",
        "2 0 {'weight': 1, 'x': 2}\n0 1 {}\n2 0 {}\n",
        "sep=;\n2;0\n0;1\n2;0\n".encode("utf-16"),
        "# café\n2 0\n0 1\n2 0\n".encode("cp1252"),
        gzip.compress(b"2 0\n0 1\n2 0\n", mtime=0),
    ],
    ids=lambda content: ascii(content[:20]),
)
@pytest.mark.filterwarnings("ignore:.*direction of the edges")
def test_edge_lists(load, content):
    pattern = load(content)
    assert pattern.shape == (1, 1, 3, 3)
    assert as_lists(pattern) == [[[[2, 2], [0], []]]]
    assert pattern.order.tolist() == [0, 2, 1]


def test_edge_list_options(load):
    assert as_lists(load("1 2\n3 1\n", first_index=1)) == [[[[2], [0], []]]]
    assert load("0 1\n", num_queries=5).shape == (1, 1, 5, 5)
    assert load("900000000 1\n", num_queries=2, num_keys=10**9).shape == (1, 1, 2, 10**9)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("ann,bob\nbob,cy\n", {}, "found no edges.*line 2"),
        ("ann,bob\nbob,cy\n1,2\n", {}, "line 2 .* is not an edge"),
        ("source,target\n", {}, "found no edges"),
        ("0,x\n1,2\n", {}, "line 1 .* is not an edge"),
        ("O,1\n1,2\n", {}, "line 1 .* is not an edge"),
        ("0,1\n#N/A,2\n", {}, "line 2 .* '#N/A' for a node"),
        ("#REF!\t1\n1\t2\n", {}, "line 1 .* is not an edge"),
        ("3\n0 1\n", {}, "line 1 .* is not an edge"),
        ("0,1\n\n2,x\n", {}, r"line 3 \('2,x'\) has 'x' for a node"),
        ("source,target\nann,bob\n1,2\n", {}, "line 2 .* is not an edge"),
        ("0,1\n2\n", {}, "line 2 .* has 1 of the 2 columns"),
        ("0 1\n1 2 3\n", {}, "line 2 .* has 3 columns"),
        ("0,1\n-1,2\n", {}, "line 2 .* '-1'"),
        ("0;1\n1.000;2\n", {}, "line 2 .* thousands"),
        ("0,1\n1.5,2\n", {}, "line 2 .* whole numbers"),
        ("0,1\n1.23457E+06,2\n", {}, "line 2 .* whole numbers"),
        ("0,1\n1,99999999999999999999\n", {}, "line 2 .* whole numbers"),
        ("0,1\n#\n1,1900000000\n", {}, "line 3 .* 1,900,000,001 rows"),
        ("0 1 2 3\n1 2 3 0\n", {}, "line 1 .* 4 columns.*source=0, target=1"),
        ("id,a,b\n0,1,2\n", {}, "unclear which are the edge"),
        ("target,other\n0,1\n", {}, "direction"),
        ("1 2\n0 1\n", {"first_index": 1}, "line 2 .* below first_index"),
        ("0 1\n0 2\n", {"num_queries": 2}, "line 2 .* does not fit"),
        ("0 1 0\n", {"drop_zeros": True}, "drop_zeros applies to matrices"),
        (BANNER + "2 2 0\n", {"first_index": 1}, "edge lists only"),
        (BANNER + "2 2 0\n", {"num_keys": 3}, "the file has 2"),
    ],
)
def test_bad_edge_lists_and_options(load, text, options, message):
    with pytest.raises(ValueError, match=message):
        load(text, **options)
