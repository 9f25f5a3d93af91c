import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from pattern_samples import messy

from csr_attention import Pattern, patterns
from csr_attention.pattern import picture


@pytest.fixture
def ax(monkeypatch):
    monkeypatch.setattr(picture, "_CHUNK", 7)
    return pytest.importorskip("matplotlib.figure").Figure().subplots()


def drawn(ax):
    return ax.images[-1].get_array().filled(np.nan)


def test_repr(device):
    pattern = patterns.causal(5, device=device)
    assert repr(pattern) == (
        "Pattern(shape=(1, 1, 5, 5), nnz=15, density=60%, row_lengths=(min 1, median 3, max 5), "
        f"device='{pattern.device}')"
    )


def test_repr_without_values():
    assert repr(patterns.full(0)) == "Pattern(shape=(1, 1, 0, 0), nnz=0, device='cpu')"
    indices = torch.empty(3, dtype=torch.int32, device="meta")
    assert repr(Pattern(indices, indices)) == "Pattern(shape=(1, 1, 2, 2), device='meta')"


def test_text(device):
    assert patterns.window(3, 1, device=device).picture() == "# . .\n# # .\n. # #"
    assert patterns.causal(7, device=device).picture(size=3) == "+ . .\n# + .\n# # +"
    assert patterns.window(100_000, 0, device=device).picture(size=2) == ": .\n. :"
    assert patterns.stack_heads([patterns.full(2), patterns.window(2, 0)]).picture(head=1) == "# .\n. #"


def test_plot_bins_the_share_that_is_filled(device, ax):
    mask = torch.rand(2, 2, 12, 20) < 0.2
    assert Pattern.from_dense(mask.to(device)).plot(batch=1, head=1, bins=4, ax=ax) is ax
    share = mask[1, 1].double().view(4, 3, 4, 5).mean((1, 3))
    np.testing.assert_allclose(drawn(ax), share.where(share > 0, torch.nan))
    assert tuple(ax.images[0].get_extent()) == (-0.5, 19.5, 11.5, -0.5)


def test_plot_shows_the_values_of_a_head_that_shares_its_pattern(device, ax):
    pattern = messy(1, 2, 6, 6, device).without_repeats()
    dense = torch.rand(2, 4, 6, 6, device=device, requires_grad=True)
    expected = dense[1, 2].where(pattern.to_dense()[0, 1], torch.nan).detach().cpu()
    pattern.plot(pattern.gather(dense), batch=1, head=2, ax=ax)
    np.testing.assert_allclose(drawn(ax), expected)
    pattern.plot(pattern.gather(dense), batch=1, head=2, bins=2, ax=ax)
    np.testing.assert_allclose(drawn(ax), expected.view(2, 3, 2, 3).nanmean((1, 3)), rtol=1e-6)


@pytest.mark.parametrize("shape", [(0, 0), (3, 0), (1, 500), (5, 5)])
@pytest.mark.parametrize("filled", [False, True])
def test_plot_draws_on_axes_of_its_own(tmp_path, shape, filled):
    pyplot = pytest.importorskip("matplotlib.pyplot")
    pyplot.switch_backend("agg")
    ax = Pattern.from_dense(torch.full(shape, filled)).plot()
    ax.figure.savefig(tmp_path / "pattern.png", dpi=30)
    pyplot.close(ax.figure)
    assert (drawn(ax) == 1).all() == (filled and 0 not in shape)


def test_bad_arguments():
    pattern = patterns.causal(3)
    with pytest.raises(ValueError, match=r"one value per entry, \[6\]"):
        pattern.plot(torch.ones(3, 3))
    with pytest.raises(IndexError, match="head must be below 1"):
        pattern.picture(head=1)
    with pytest.raises(ValueError, match="bins must be"):
        pattern.plot(bins=0)


def test_the_gallery_in_the_docs_is_what_its_script_draws(tmp_path):
    image = pytest.importorskip("matplotlib.image")
    import gallery

    docs = Path(__file__).parents[2] / "docs"
    shutil.copy(docs / "patterns.md", tmp_path)
    gallery.write(tmp_path)
    assert (tmp_path / "patterns.md").read_bytes() == (docs / "patterns.md").read_bytes()
    for name in gallery.GALLERY:
        new, kept = (image.imread(folder / "gallery" / f"{name}.png") for folder in (tmp_path, docs))
        is_entry = [picture[3:-2:2, 3:-2:2, 0] < 0.5 for picture in (new, kept)]
        assert is_entry[0].any()
        np.testing.assert_array_equal(*is_entry)
