"""A bias on each way by which a tile's cells find their entries."""

import pytest
import torch
from problems import BF16, F16, Target, Variant, make_counts, make_problem

from csr_attention.engines.fused.tile import launches as launcher
from csr_attention.engines.fused.tile.plan import TILE
from csr_attention.engines.fused.tile.positions import THIN_ENTRIES, count_bits

pytestmark = [pytest.mark.gpu, pytest.mark.tiles]

TILES, GATHER = Target("cuda", "tile"), Target("cuda", "gather")


@pytest.fixture
def passes(monkeypatch):
    """The plan and the positions of each pass."""
    found, add_pass = {}, launcher.add_pass

    def watched(job, which, plan, positions, *args, **keywords):
        found[which.name] = plan, positions
        add_pass(job, which, plan, positions, *args, **keywords)

    monkeypatch.setattr(launcher, "add_pass", watched)
    return found


def band_and_strays(size, *heads):
    """Each window has both thick tiles and thin ones."""
    is_near = (torch.arange(size)[:, None] - torch.arange(size)).abs() < 40
    return (is_near | (torch.rand(*heads or (1, 1), size, size) < 0.003)).to(torch.int8)


@pytest.mark.parametrize("shuffle", [False, True], ids=["sorted", "unsorted"])
@pytest.mark.parametrize("variant", [Variant(BF16, 64, 64, "bias"), Variant(F16, 256, 256, "masks bias")], ids=str)
def test_thin_and_thick_tiles(passes, variant, shuffle):
    counts = band_and_strays(700, 1, 2)
    problem = make_problem(variant, counts, "cuda", batch=2, shuffle=shuffle, spare=3, padding=-1)
    TILES.check(problem.having(bias=problem.arguments["bias"][:1]))
    for name, (plan, positions) in passes.items():
        is_thin = count_bits(plan.bits[: plan.first_tiles[-1]]).sum(1) <= THIN_ENTRIES
        assert is_thin.any() and not is_thin.all() and positions.thin is not None
        assert (positions.entries is not None) == shuffle
        assert (positions.by_column is not None) == (name == "KEY" and not shuffle)


@pytest.mark.parametrize("shuffle", [False, True], ids=["sorted", "unsorted"])
@pytest.mark.parametrize("variant", [Variant(BF16, 64, 64), Variant(F16, 64, 64, "bias")], ids=str)
def test_a_full_transposed_plan_with_room_to_spare(passes, variant, shuffle):
    counts = (torch.rand(2, 12, 570, 530) < 0.3).to(torch.int8)
    counts[0, :4, :, 192:384] = 0
    TILES.check(make_problem(variant, counts, "cuda", batch=2, heads=12, shuffle=shuffle))
    if variant.options:
        assert len(passes["KEY"][0].bits) > passes["KEY"][0].first_tiles[-1]


def test_tiles_on_each_side_of_thin(passes):
    counts = torch.zeros(1, 1, 4 * TILE, 4 * TILE, dtype=torch.int8)
    for block, entries in enumerate((1, THIN_ENTRIES - 1, THIN_ENTRIES, THIN_ENTRIES + 1)):
        own = slice(block * TILE, (block + 1) * TILE)
        counts[0, 0, own, own] = (torch.randperm(TILE * TILE) < entries).view(TILE, TILE)
    TILES.check(make_problem(Variant(F16, options="bias"), counts, "cuda", heads=2))
    assert all((positions.thin[: plan.first_tiles[-1], 0] >= 0).sum() == 3 for plan, positions in passes.values())


@pytest.mark.parametrize("counts", [lambda: band_and_strays(500), lambda: make_counts("causal", 500, 500)])
def test_heads_that_share_keys_and_a_strided_bias(passes, counts):
    problem = make_problem(Variant(F16, options="bias"), counts(), "cuda", heads=4, kv_heads=2)
    TILES.check(problem.having(bias=problem.arguments["bias"].float().mT.contiguous().mT))
    assert passes["KEY"][1].by_column is not None


@pytest.mark.parametrize("shuffle", [False, True], ids=["sorted", "unsorted"])
def test_rows_that_are_repaired_find_their_bias(shuffle):
    problem = make_problem(Variant(F16, options="bias"), band_and_strays(400), "cuda", shuffle=shuffle)
    arguments = problem.arguments
    arguments["value"][:, :, ::90] = torch.nan
    arguments["bias"].masked_fill_(arguments["columns"] % 90 == 0, -torch.inf)
    found, expected = TILES.run(problem), GATHER.run(problem)
    assert all(each.isfinite().all() for each in expected.values())
    torch.testing.assert_close(found, expected, rtol=1e-2, atol=1e-2)
