"""What the release wrote opens, and gives the release's results."""

import io
import pickle
import pkgutil
import zipfile

import pytest
import torch
from stored import ARCHIVE, MODULES, OBJECTS, PATTERNS, numbers, one_rank, use_pattern, use_sharded

from csr_attention import Pattern


def read(name):
    return zipfile.Path(ARCHIVE, name).read_bytes()


def load(name, *, weights_only):
    return torch.load(io.BytesIO(read(name)), weights_only=weights_only)


RESULTS = load("results.pt", weights_only=True)


def skip_without_extras(name):
    if "pyg" in name:
        pytest.importorskip("torch_geometric")


@pytest.mark.parametrize("name", OBJECTS)
def test_whole_objects(name):
    skip_without_extras(name)
    _, use = OBJECTS[name]
    values = [load(f"{name}/{file}.pt", weights_only=name.endswith("pattern")) for file in ("fresh", "used")]
    for value in (*values, pickle.loads(read(f"{name}/used.pickle"))):
        torch.testing.assert_close(use(value), RESULTS[name])
        torch.testing.assert_close(use(pickle.loads(pickle.dumps(value))), RESULTS[name])


@pytest.mark.parametrize("name", MODULES)
def test_state_dicts(name):
    skip_without_extras(name)
    make, use = MODULES[name]
    module = make()
    module.load_state_dict(load(f"{name}/state.pt", weights_only=True))
    torch.testing.assert_close(use(module), RESULTS[name])


@pytest.mark.parametrize("name", PATTERNS)
def test_pattern_files(name, tmp_path):
    path = tmp_path / "pattern.npz"
    path.write_bytes(read(f"{name} pattern/file.npz"))
    torch.testing.assert_close(use_pattern(Pattern.load(path)), RESULTS[f"{name} pattern"])


@pytest.mark.parametrize("name", PATTERNS)
def test_a_stored_pattern_is_the_one_that_is_built_today(name):
    torch.testing.assert_close(use_pattern(PATTERNS[name]()), RESULTS[f"{name} pattern"])


@pytest.mark.parametrize("extra, word", [("torch", ""), ("torch_geometric", "pyg"), ("transformers", "transformers")])
def test_functions_and_classes_held_by_reference(extra, word):
    pytest.importorskip(extra)
    references = pickle.loads(read("references.pickle"))
    names = [name for name in references if (f"integrations.{word}" in name if word else "integrations" not in name)]
    assert names
    assert [name for name in names if pickle.loads(references[name]) is not pkgutil.resolve_name(name)] == []


@pytest.mark.parametrize("file", ["fresh", "used"])
def test_a_sharded_pattern(file):
    with one_rank():
        torch.testing.assert_close(use_sharded(load(f"sharded/{file}.pt", weights_only=False)), RESULTS["sharded"])


def test_an_explanation():
    explanation = pickle.loads(read("explanation.pickle"))
    assert explanation.engine == "staged"
    assert explanation.reason in str(explanation)


@pytest.mark.skipif(torch.__version__ < "2.11", reason="torch reads no program that a newer torch exported")
def test_an_exported_program():
    x = numbers(2, 8, 8).requires_grad_()
    outs = torch.export.load(io.BytesIO(read("program.pt2"))).module()(x)
    torch.testing.assert_close((outs, torch.autograd.grad(sum(out.sin().sum() for out in outs), x)), RESULTS["program"])
