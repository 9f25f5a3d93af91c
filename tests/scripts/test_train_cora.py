import re
from pathlib import Path

import numpy
import pytest
import train_cora as released_path
from examples import train_cora

CORA = Path(__file__).resolve().parents[3] / "shared" / "data" / "cora.npz"


def accuracy(capsys, *arguments):
    released_path.main([str(argument) for argument in arguments])
    return float(re.search(r"test accuracy ([\d.]+)%", capsys.readouterr().out)[1])


@pytest.fixture
def pairs():
    """Each even node has no words, and a label that only its odd neighbour's word gives away."""
    node = numpy.arange(120)
    labels = numpy.random.default_rng(0).integers(3, size=60).repeat(2)
    masks = {name: node % 6 == 2 * i for i, name in enumerate(train_cora.SPLITS)}
    features = numpy.eye(3)[labels] * (node % 2)[:, None]
    return {"offset": numpy.arange(121), "columns": node ^ 1, "features": features, "labels": labels, **masks}


@pytest.mark.skipif(not CORA.exists(), reason="needs the Cora graph")
def test_cora(device, capsys):
    assert accuracy(capsys, CORA, "--device", device) >= 78


@pytest.mark.parametrize(("model", "epochs"), [("transformer", 40), ("gat", 250)])
def test_labels_are_learnt_through_the_edges(pairs, device, model, epochs, tmp_path, capsys):
    numpy.savez(tmp_path / "pairs.npz", **pairs)
    assert accuracy(capsys, tmp_path / "pairs.npz", "--device", device, "--model", model, "--epochs", epochs) == 100


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"labels": None}, "lacks the arrays labels"),
        ({"labels": [0]}, "120 nodes"),
        ({"val_mask": [False] * 120}, "select"),
    ],
)
def test_bad_files_are_refused(pairs, change, message, tmp_path, capsys):
    numpy.savez(tmp_path / "bad.npz", **{name: a for name, a in (pairs | change).items() if a is not None})
    with pytest.raises(SystemExit):
        train_cora.main([str(tmp_path / "bad.npz"), "--device", "cpu"])
    assert message in capsys.readouterr().err
