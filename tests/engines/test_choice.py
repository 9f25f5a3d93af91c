"""Which engine `auto` picks on a GPU, and what `explain` says of it."""

import pytest
import torch
from problems import BF16, F16, F32, F64
from steps import plans_in

from csr_attention import Pattern, explain, patterns, sparse_attention
from csr_attention.engines.fused.engine import FusedEngine
from csr_attention.engines.staged import engine as staged
from csr_attention.runtime import gpus

pytestmark = [pytest.mark.gpu, pytest.mark.tiles]

CUDA = "cuda"


def well_filled():
    return patterns.window(2048, 127, device=CUDA)


def thin():
    return patterns.random(10_000, 16, device=CUDA)


def inputs(pattern, dtype=F16, *, dim=32, heads=32, kv_heads=32):
    _, _, rows, keys = pattern.shape
    shapes = [(1, heads, rows, dim), (1, kv_heads, keys, dim), (1, kv_heads, keys, dim)]
    return *(torch.randn(shape, dtype=dtype, device=CUDA) for shape in shapes), pattern


@pytest.fixture
def engines_run(monkeypatch):
    """The name of the engine behind each call."""
    names, attend, forward = [], staged.attend, FusedEngine.forward

    def watched_forward(engine, call, **options):
        names.append(engine.name)
        return forward(engine, call, **options)

    monkeypatch.setattr(staged, "attend", lambda call: names.append("staged") or attend(call))
    monkeypatch.setattr(FusedEngine, "forward", watched_forward)
    return names


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_a_well_filled_pattern_gets_tile_and_shows_its_fill(dtype):
    pattern = well_filled()
    found = explain(*inputs(pattern, dtype))
    tiles = 1 + 2 + 3 * 30  # the first two windows of 64 rows reach fewer keys
    assert found.engine == "tile" and found.fill == pytest.approx(pattern.nnz / (tiles * 64 * 64))
    assert all(text in str(found) for text in ("tile", found.reason, f"{found.fill:.1%}", f"{pattern.nnz:,} entries"))


def test_a_thin_pattern_gets_gather_and_builds_no_plan(engines_run):
    pattern = thin()
    found = explain(*inputs(pattern))
    assert found.engine == "gather" and "too few keys" in found.reason and 1 / 70 < found.fill < 1 / 50
    sparse_attention(*inputs(pattern))
    assert engines_run == ["gather"] and not plans_in(pattern)


def test_heads_that_share_keys_fill_the_tiles_of_a_thin_pattern():
    pattern = patterns.random(4096, 256, num_keys=65_536, device=CUDA)
    assert explain(*inputs(pattern, heads=16, kv_heads=16)).engine == "gather"
    found = explain(*inputs(pattern, heads=16, kv_heads=1))
    assert found.engine == "tile" and found.fill == pytest.approx(1 / 4, rel=0.05)


def test_only_training_makes_the_transposed_plan():
    query, key, value, pattern = inputs(well_filled())
    sparse_attention(query, key, value, pattern)
    assert len(plans_in(pattern)) == 1
    sparse_attention(query.requires_grad_(), key, value, pattern).sum().backward()
    assert len(plans_in(pattern)) == 2


def test_one_repeat_sends_a_pattern_to_gather_and_explain_says_so(engines_run):
    source = well_filled()
    columns = source.columns.clone()
    columns[..., -1] = columns[..., -2]
    arguments = inputs(Pattern(source.offset, columns))
    found = explain(*arguments)
    assert found.engine == "gather" and "repeats a column" in found.reason
    sparse_attention(*arguments)
    assert engines_run == ["gather"]
    with pytest.raises(ValueError, match="repeats a column.*engine='auto'"):
        sparse_attention(*arguments, engine="tile")


def test_a_tiny_problem_is_not_even_surveyed():
    pattern = patterns.full(64, device=CUDA)
    kept = len(pattern.store.values())
    found = explain(*inputs(pattern))
    assert found.engine == "gather" and "too small" in found.reason
    assert found.fill is None and "fill" not in str(found) and len(pattern.store.values()) == kept
    assert explain(*inputs(pattern), engine="tile").fill == 1


@pytest.mark.parametrize(
    "dtype, dim, scale, engine, reason",
    [
        (F32, 32, None, "gather", "set_float32_matmul_precision"),
        (F16, 264, None, "gather", "at most 256"),
        (F16, 32, -1.0, "gather", "positive scale"),
        (F16, 584, None, "staged", "at most 576"),
        (F64, 32, None, "staged", "not torch.float64"),
    ],
)
def test_what_tile_cannot_serve_goes_to_the_next_engine(dtype, dim, scale, engine, reason):
    pattern = well_filled()
    found = explain(*inputs(pattern, dtype, dim=dim), scale=scale)
    assert found.engine == engine and reason in found.reason and found.fill is None and not plans_in(pattern)


def test_a_gpu_without_the_instructions_does_not_get_tile(monkeypatch):
    arguments = inputs(well_filled())
    monkeypatch.setattr(gpus, "describe", lambda device: gpus.Gpu((7, 5), 40, 1 << 22))
    found = explain(*arguments)
    assert found.engine == "gather" and "compute capability 8.0" in found.reason
    with pytest.raises(ValueError, match="compute capability 8.0"):
        sparse_attention(*arguments, engine="tile")


def test_float32_gets_tile_just_while_torch_allows_tf32(engines_run, tf32):
    arguments = inputs(well_filled(), F32)
    for precision in ("high", "highest", "medium", "highest"):
        torch.set_float32_matmul_precision(precision)
        sparse_attention(*arguments)
    assert engines_run == ["tile", "gather", "tile", "gather"]


@pytest.mark.parametrize("build, engine", [(well_filled, "tile"), (thin, "gather")])
def test_the_choice_is_the_same_on_every_call(engines_run, build, engine):
    *tensors, pattern = inputs(build())
    first, out = explain(*tensors, pattern), sparse_attention(*tensors, pattern)
    for same in [(pattern,), (build(),), (pattern.offset.long(), pattern.columns.long())]:
        assert torch.equal(sparse_attention(*tensors, *same), out)
        assert explain(*tensors, *same) == first
    assert first.engine == engine and engines_run == [engine] * 4


def test_one_pattern_follows_each_call_and_not_the_one_before(engines_run):
    pattern = well_filled()
    for options in [{}, {"dtype": F32}, {"heads": 1, "kv_heads": 1}, {}]:
        sparse_attention(*inputs(pattern, **options))
    assert engines_run == ["tile", "gather", "gather", "tile"]


def test_packed_heads_do_not_hide_a_thin_transposed_plan():
    """Four packed heads fill the forward's tiles to 6%, but the key pass cannot pack them."""
    pattern = patterns.random(8192, 32, seed=0).to("cuda")
    query = torch.empty(1, 32, 8192, 128, dtype=torch.bfloat16, device="cuda")
    found = explain(query, query[:, :8], query[:, :8], pattern)
    assert found.engine == "gather" and found.fill < 0.02
