"""What other tools write, the options that settle it, and the limits on a file's size."""

import bz2
import gzip
import io
import tarfile
import zipfile

import numpy as np
import pytest
import torch
from pattern_samples import as_lists

from csr_attention import Pattern
from csr_attention.pattern.files import edge_list, room

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

EDGES = np.array([[3, 0, 3], [2, 1, 0]])
PAIRS = {(3, 2), (0, 1), (3, 0)}
MATRIX = "%%MatrixMarket matrix coordinate real {}\n2 2 2\n1 1 0\n2 1 5\n"


@pytest.fixture
def load(tmp_path):
    def load(content, **options):
        (tmp_path / "file").write_bytes(content.encode() if isinstance(content, str) else content)
        return Pattern.load(tmp_path / "file", **options)

    return load


def written(save, *args, **kwargs):
    save(stream := io.BytesIO(), *args, **kwargs)
    return stream.getvalue()


def table(head, row):
    return head + "".join(row.format(i=i, s=s, t=t) + "\n" for i, (s, t) in enumerate(EDGES.T, 1))


def pairs(pattern):
    return set(map(tuple, pattern.to_edge_index().T.tolist()))


def short(value):
    return ascii(value)[:30]


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (table("query_idx,key_idx\n", "{t},{s}"), {}),
        (table("layer,head,dst_idx,src_idx\n", "0,0,{t},{s}"), {}),
        (table("TargetPaper;SourcePaper;score\n", "{t};{s};1"), {}),
        (table("# q_idx kv_idx\n", "{t} {s}"), {}),
        (table("src,dst,src_idx,k\n", "{s},{t},9,9"), {}),
        (table("node_1,node_2\n", "{s},{t}"), {}),
        (table('"V1" "V2"\n', '"{i}" {s} {t}'), {}),
        (table('"V1" "V2"\n', '"{i}" {t} {s}'), {"source": "V2"}),
        (table('"to" "from" "year"\n', '"{i}" {t} {s} 2001'), {}),
        (table('"","V1","V2"\n', '"{i}",{s},{t}'), {}),
        (table("from to\n", "{i} {s} {t}"), {"source": 1, "target": 2}),
        (table(",0,1\n", "{i},{s},{t}"), {}),
        (table("0,1\n", "{s},{t}"), {"source": "0", "target": "1"}),
        (table("", "{s} {t} 0.5 100"), {"source": 0, "target": 1}),
        (table("", "x,{t},y,{s}"), {"source": 3, "target": np.int64(1)}),
        (table("u,v,score\n", "{s},{t},1"), {"source": 0, "target": 1}),
        (table("Run 7\nU,V,score\n", "{t},{s},1"), {"source": "v", "target": "u"}),
        (table("% a b c d\n", "1 {t} {s} 1"), {"source": "c", "target": "b"}),
        (table("row,col,value\n", "{t},{s},1"), {"source": "col"}),
        (table("source,target\n", "{t},{s}"), {"target": 0}),
        (table("% asym positive\n% 3 4 4\n", "{s} {t} 1 1700000000"), {}),
        (table("% sym unweighted\n", "{s} {t}"), {"symmetric": False}),
        (written(np.save, EDGES), {}),
        (written(np.save, EDGES.T.astype(float)), {}),
        (gzip.compress(written(np.save, EDGES[::-1].astype(">u2")), mtime=0), {"source": 1}),
        (written(np.save, np.vstack([[9] * 3, EDGES + 1]).T), {"source": 1, "target": 2, "first_index": 1}),
        (written(np.savez, edge_index=EDGES, x=np.ones((4, 2))), {}),
        (written(np.savez, EDGES), {}),
        (written(np.savez, src=EDGES[0], dst=EDGES[1]), {}),
        (written(np.savez, col=EDGES[0], row=EDGES[1]), {"source": "col", "target": "row"}),
    ],
    ids=short,
)
def test_columns(load, content, options):
    pattern = load(content, **options)
    assert pattern.equal(Pattern.from_edge_index(EDGES, 4))
    assert pattern.order.tolist() == [2, 1, 0]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (table("row,col\n", "{s},{t}"), "source="),
        (table("# i j value\n", "{s} {t} 1"), "source="),
        (table("cited,citing\n", "{s},{t}"), "source="),
        (table("V1 V2\n", "{s} {t} 1"), "source=1, target=2"),
        (table("# Undirected graph: x.txt\n# FromNodeId\tToNodeId\n", "{s}\t{t}"), "symmetric=True"),
        (table("Source,Target,Type\n", "{s},{t},Undirected"), "symmetric=True"),
    ],
    ids=short,
)
def test_an_open_question_is_a_warning_until_an_option_settles_it(load, content, message):
    with pytest.warns(UserWarning, match=message) as caught:
        assert pairs(load(content)) == PAIRS
    assert caught[0].filename == __file__
    assert pairs(load(content, source=0, target=1, symmetric=False)) == PAIRS


def test_other_warnings(load):
    with pytest.warns(UserWarning, match="line 1 .* counts the nodes and edges"):
        load(table("4 3\n", "{s} {t}"))
    with pytest.warns(UserWarning, match=r"read as \[2, E\]"):
        assert pairs(load(written(np.save, EDGES[:, :2]))) == {(3, 2), (0, 1)}
    with pytest.warns(UserWarning, match="drop_zeros left out nothing"):
        load(written(np.savez, offset=[0, 1], columns=[0]), drop_zeros=True)


def test_mirrored_edges_are_added_once_and_point_at_their_line(load):
    edges = "1 2\n3 3\n1 3\n3 1\n"
    for pattern in (load("% sym unweighted\n" + edges, first_index=1), load(edges, first_index=1, symmetric=True)):
        assert as_lists(pattern) == [[[[1, 2], [0], [0, 2]]]]
        assert pattern.order.tolist() == [0, 3, 0, 2, 1]
        assert pattern.align(torch.tensor([10, 20, 30, 40])).tolist() == [10, 40, 10, 30, 20]


def test_sizes(load):
    assert as_lists(load("% bip unweighted\n1 1\n3 2\n", first_index=1)) == [[[[0], [2]]]]
    assert load("% bip\n0 0\n2 1\n", source=1).shape == (1, 1, 3, 2)
    assert load("% bip\n0 0\n2 1\n", num_keys=7).shape == (1, 1, 2, 7)
    assert load(written(np.savez, edge_index=EDGES, num_nodes=9)).shape == (1, 1, 9, 9)
    assert load(written(np.save, EDGES[:, :0]), num_queries=2).shape == (1, 1, 2, 2)


def test_symmetric_matrices(load):
    pytest.importorskip("scipy")
    assert as_lists(load(MATRIX.format("general"), symmetric=True)) == [[[[0, 1], [0]]]]
    assert as_lists(load(MATRIX.format("symmetric"), symmetric=True, drop_zeros=True)) == [[[[1], [0]]]]
    assert as_lists(load(MATRIX.format("symmetric"), symmetric=False)) == [[[[0], [0]]]]
    with pytest.raises(ValueError, match="source= and target= apply to edge lists"):
        load(MATRIX.format("general"), source=1)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("u,v,score\n0,1,2\n", {}, "source=0, target=1"),
        ("from to\n1 3 2\n", {}, "source=1, target=2"),
        ("from_year,to_year,u,v\n1,2,3,4\n", {}, "source="),
        ("\t0\t1\n\t2\t3\n", {}, "line 1"),
        ("a,b\n0,1\n", {"source": "c"}, r"source='c' must pick one of the 2 columns.*\['a', 'b'\]"),
        ("0,1\n", {"target": 2}, "target=2 must pick"),
        ("0,1\n", {"source": -1}, "source must be between"),
        ("0,1\n", {"source": 1, "target": 1}, "different columns"),
        ("0 1 2 3\n", {"source": 1}, "both source= and target="),
        ("% bip\n1 1\n", {"symmetric": True}, "one set of nodes"),
        (written(np.savez, offset=[0, 1], columns=[0]), {"symmetric": True}, "transpose"),
        (written(np.savez, offset=[0, 1], columns=[0]), {"target": 0}, "edge lists only"),
        (written(np.savez, edge_index=EDGES), {"drop_zeros": True}, "applies to matrices"),
        (written(np.savez, edge_index=EDGES, num_nodes=3), {}, "edge 0 does not fit"),
        (written(np.savez, edge_index=EDGES, num_nodes=5), {"num_queries": 6}, "the file has 5"),
        (written(np.savez, edge_index=EDGES, num_nodes_list=[4, 4]), {}, "must be one integer"),
        (written(np.savez, src=[0], dst=[0, 1]), {}, "one length"),
        (written(np.save, EDGES / 2), {}, "edge 0 .* whole numbers"),
        (written(np.save, EDGES * np.nan), {}, "edge 0 .* whole numbers"),
        (written(np.save, EDGES * 10**8), {}, "edge 0 implies 300,000,001 rows.*limit"),
        (written(np.save, np.eye(3, dtype=int)), {}, "from_dense"),
        (written(np.save, EDGES)[:-1], {}, "header claims"),
    ],
    ids=short,
)
def test_refusals(load, content, options, message):
    with pytest.raises(ValueError, match=message):
        load(content, **options)


@pytest.mark.parametrize("options", [{"symmetric": "no"}, {"source": 1.0}, {"target": True}])
def test_options_of_the_wrong_type(load, options):
    with pytest.raises(TypeError, match=next(iter(options))):
        load("0 1\n", **options)


def test_other_formats_are_told_what_is_readable(load):
    with zipfile.ZipFile(zipped := io.BytesIO(), "w") as archive:
        archive.writestr("edges.csv", "0,1\n")
    with tarfile.open(fileobj=(tarred := io.BytesIO()), mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("out.edges"))
    texts = ["4 3\n2 3 4\n1\n1\n1\n", "3 2 011\n2\n", "c x\np edge 2 1\ne 1 2\n", "*Vertices 2\n*Arcs\n1 2\n", "<gexf>"]
    pickled = written(lambda stream: torch.save(torch.ones(2), stream))
    for content in (*texts, zipped.getvalue(), tarred.getvalue(), pickled, bz2.compress(b"0 1\n")):
        with pytest.raises(ValueError, match="Readable are edge lists .* Matrix Market"):
            load(content)


@pytest.mark.parametrize(
    "row", ["{s} {t} ", "{s},{t},0.5", '"{s}";"{t}";"a b"', "{s}\t{t}\t-1e3\t", "{s}.0 {t}.0", "{s} {t} {{'w': 1}}"]
)
def test_sound_lines_are_left_to_numpy(load, monkeypatch, row):
    split, line = [], edge_list._Line
    monkeypatch.setattr(edge_list, "_Line", lambda *args: split.append(args) or line(*args))
    assert pairs(load(table("", row))) == PAIRS
    assert len(split) == 1


def test_what_cannot_fit_is_refused_with_the_limit(load, monkeypatch):
    with pytest.raises(ValueError, match="line 2 .* limit of 1,000,000 characters"):
        load("0 1\n" + "1 " * 500_001)
    monkeypatch.setattr(room, "memory_limit", lambda less_used: 2**24)
    zeros = np.zeros(2**20, int)
    for content, options in [
        (gzip.compress(zeros.tobytes(), 1), {}),
        (written(np.savez_compressed, offset=[0, 2**20], columns=zeros), {}),
        ("0 1\n" * 2**19, {}),
        ("0 1\n", {"num_queries": 10**9}),
    ]:
        with pytest.raises(ValueError, match="the limit here is 16 MiB"):
            load(content, **options)
