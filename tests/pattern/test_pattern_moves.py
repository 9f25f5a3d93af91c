"""A pattern goes where tensors go: to devices, through a `DataLoader`, in modules, and through `tree_map`."""

import copy
import io
import pickle

import pytest
import torch
from compact_samples import is_compact
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from csr_attention import Pattern, patterns, sparse_attention
from csr_attention.nn import PatternBuffer


def edges():
    return Pattern.from_edge_index(torch.randint(24, (2, 60)), 24)


BUILDERS = {
    "entries": lambda: patterns.random(24, 3, heads=2),
    "edges": edges,
    "loops": lambda: edges().with_self_loops(),
    "transposed edges": lambda: edges().transpose(),
    "table": lambda: patterns.top_k(torch.randint(-1, 24, (24, 3))),
    "compact": lambda: patterns.window(24, 7),
    "transposed compact": lambda: patterns.window(24, 7).transpose(),
    "empty": lambda: patterns.full(0),
}


@pytest.fixture(params=BUILDERS)
def pattern(request):
    return BUILDERS[request.param]()


def given_places(pattern):
    origin = pattern._find_origin()
    return origin and (origin.places.tolist(), origin.count)


def assert_same(found, pattern):
    assert type(found.storage) is type(pattern.storage) and found.equal(pattern)
    assert (found.nnz, found.longest_row) == (pattern.nnz, pattern.longest_row)
    torch.testing.assert_close(found.order, pattern.order, check_device=False)
    assert given_places(found) == given_places(pattern)


def model_of(pattern):
    return torch.nn.ModuleDict({"linear": torch.nn.Linear(2, 2), "pattern": PatternBuffer(pattern)})


def test_pinning_copies_every_tensor_and_checks_nothing(pattern, monkeypatch):
    """Without an accelerator nothing can be pinned, so a clone stands in."""
    pinned = []
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: pinned.append(tensor.clone()) or pinned[-1])
    monkeypatch.setattr(Pattern, "_check_and_own", lambda *_: pytest.fail("checked"))
    with torch.inference_mode():
        found = pattern.pin_memory()
    assert {t.data_ptr() for t in found.tensors()} == {t.data_ptr() for t in pinned}
    assert_same(found, pattern)


@pytest.mark.gpu
def test_a_pinned_pattern_moves_without_waiting(pattern):
    (pinned,) = DataLoader([pattern], batch_size=None, pin_memory=True)
    assert all(t.is_pinned() for t in pinned.tensors() if t.numel()) and not pattern.is_pinned()
    assert pinned.is_pinned() and pinned.pin_memory() is pinned
    torch.cuda.set_sync_debug_mode("error")
    try:
        moved = pinned.to("cuda", non_blocking=True)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(t.is_cuda for t in moved.tensors()) and moved.to("cuda") is moved
    assert_same(moved.to("cpu", non_blocking=True), pattern)
    with pytest.raises(ValueError, match="only a pattern on the CPU"):
        moved.pin_memory()


@pytest.mark.parametrize("workers", [0, 1])
def test_a_loader_stacks_patterns_as_it_does_tensors(workers):
    samples = [(torch.randn(2, 24, 4), each) for each in (edges(), patterns.window(24, 7), edges())]
    ((x, batch),) = DataLoader(samples, batch_size=3, num_workers=workers)
    apart = [sparse_attention(row[None], row[None], row[None], each) for row, each in samples]
    torch.testing.assert_close(sparse_attention(x, x, x, batch.to("cpu", non_blocking=True)), torch.cat(apart))


def test_a_buffer_follows_its_module(pattern, device):
    model = model_of(pattern)
    assert model.half().to("cpu", torch.float64).pattern() is pattern
    assert model.to(device).pattern().device == model.linear.weight.device
    assert_same(model.cpu().pattern(), pattern)
    assert model.to("meta").pattern().device.type == "meta" and model.pattern().shape == pattern.shape


def test_a_state_dict_holds_only_tensors_and_restores_the_pattern(pattern, device):
    state, file, restored = model_of(pattern).state_dict(), io.BytesIO(), model_of(patterns.full(1)).to(device)
    torch.testing.assert_close(state["pattern._extra_state"], model_of(pattern).state_dict()["pattern._extra_state"])
    torch.save({name: tensor.clone() for name, tensor in state.items()}, file)
    restored.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert restored.pattern().device.type == device
    assert_same(restored.pattern().to("cpu"), pattern)


def test_a_model_made_on_the_meta_device_is_filled_by_loading(device):
    pattern = edges()
    state, blank = model_of(pattern).state_dict(), model_of(pattern).to("meta")
    blank.load_state_dict(blank.state_dict())
    assigned, emptied = copy.deepcopy(blank), blank.to_empty(device=device)
    emptied.load_state_dict(state)
    assigned.load_state_dict(state, assign=True)  # last, since torch writes `assign` into the state's metadata
    for model in (assigned, emptied):
        assert model.pattern().device == model.linear.weight.device and model.pattern().equal(pattern)


def test_a_buffer_is_pickled_under_its_public_name():
    data = pickle.dumps(model := model_of(edges()))
    assert b"csr_attention.nn" in data and b"pattern.buffer" not in data
    assert_same(pickle.loads(data).pattern(), model.pattern())


def test_what_is_no_pattern_is_refused_and_changes_nothing():
    buffer = PatternBuffer(pattern := edges())
    state = buffer.get_extra_state()
    damaged = state.clone()
    damaged[len(state) // 2 :][:64] += 1
    for wrong, error in [(state.float(), TypeError), (state[:-30], ValueError), (damaged, ValueError)]:
        with pytest.raises(error, match="state of a PatternBuffer"):
            buffer.load_state_dict({"_extra_state": wrong})
    with pytest.raises(TypeError, match="pattern must be a Pattern"):
        buffer.pattern = pattern.to_dense()
    with pytest.raises(TypeError, match="non_blocking"):
        pattern.to("cpu", non_blocking="yes")
    assert buffer() is pattern


def test_a_map_over_tensors_gives_the_pattern_back_or_a_copy(pattern, device):
    was_compact = is_compact(pattern)
    assert tree_map(torch.detach, pattern) is pattern and is_compact(pattern) == was_compact
    moved = tree_map(lambda tensor: tensor.to(device, copy=True), pattern)
    assert moved is not pattern and moved.device.type == device
    assert [t.shape for t in tree_leaves(moved)] == [t.shape for t in tree_leaves(pattern)]
    assert_same(moved.to("cpu"), pattern)


@pytest.mark.parametrize("name", ["edges", "compact"])
def test_a_map_that_spoils_the_indices_is_refused(name):
    with pytest.raises(ValueError, match="must start at 0"):
        tree_map(lambda tensor: tensor + 1, BUILDERS[name]())


@pytest.mark.parametrize("name", ["edges", "compact"])
def test_transforms_and_checkpoints_pass_the_very_pattern_on(name):
    pattern, x = BUILDERS[name](), torch.randn(3, 1, 1, 24, 4, requires_grad=True)

    def attend(x, given):
        assert given is pattern
        return sparse_attention(x, x, x, given).sum()

    (expected,) = torch.autograd.grad(checkpoint(attend, x[:, 0], pattern, use_reentrant=False), x)
    torch.testing.assert_close(torch.vmap(torch.func.grad(attend), (0, None))(x, pattern), expected)
