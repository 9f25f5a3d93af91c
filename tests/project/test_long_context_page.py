"""The recipes of docs/long-context.md against dense attention in float64, under masks that plain loops make."""

import itertools
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

from csr_attention import patterns

N, BLOCK = 48, 8
ROW, KEY = torch.arange(N)[:, None], torch.arange(N)


@pytest.fixture(scope="module")
def page():
    text, names = (Path(__file__).parents[2] / "docs" / "long-context.md").read_text("utf-8"), {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), names)
    return SimpleNamespace(**names)


def draw(heads, rows=N, dim=8):
    return torch.randn(2, heads, rows, dim, dtype=torch.float64, requires_grad=True)


def weights(q, k, keep):
    scores = q @ k.repeat_interleave(q.shape[1] // k.shape[1], 1).mT * q.shape[3] ** -0.5
    shares = scores.exp() * keep
    return shares / shares.sum(3, keepdim=True).clamp(min=1e-100)


def dense(q, k, v, keep):
    return weights(q, k, keep) @ v.repeat_interleave(q.shape[1] // v.shape[1], 1)


def means(x):
    return torch.stack([part.mean(2) for part in x.split(BLOCK, 2)], 2)


def best_of(scores, top, candidates):
    """Marks the `top` highest among the first `candidates(row)` of each row."""
    keep = torch.zeros_like(scores, dtype=torch.bool)
    for line in itertools.product(*map(range, scores.shape[:3])):
        keep[line][scores[line][: candidates(line[2])].argsort(descending=True)[:top]] = True
    return keep


def own_and_best_blocks(scores, top):
    earlier = best_of(scores, top - 1, lambda row: row // BLOCK).repeat_interleave(BLOCK, 3)
    return earlier | ((KEY // BLOCK == ROW // BLOCK) & (KEY <= ROW))


def assert_same(found, expected, inputs):
    grad = torch.randn_like(expected)
    assert_close(*([out, *torch.autograd.grad(out, inputs, grad, retain_graph=True)] for out in (found, expected)))


def test_deepseek(page):
    (q, latent), indexer = (draw(4), draw(1)), [draw(24), draw(1), draw(24, dim=1)]  # so many heads that no scores tie
    with torch.no_grad():
        indexer[2] /= 8
    out, loss = page.deepseek(q, latent, *indexer, top=5, value_dim=6)
    scores = torch.einsum("bhi,bhij->bij", indexer[2][..., 0], (indexer[0] @ indexer[1].mT).relu())[:, None]
    keep = best_of(scores, 5, lambda row: row + 1)
    assert_same(out, dense(q, latent, latent[..., :6], keep), [q, latent])
    target, guess = weights(q, latent, keep).mean(1, keepdim=True), scores.masked_fill(~keep, -torch.inf).softmax(3)
    assert_same(loss, (target[keep] * (target[keep] / guess[keep]).log()).sum() / (2 * N), indexer)
    assert torch.autograd.grad(loss, [q, latent], allow_unused=True) == (None, None)


def test_nsa(page):
    q, k, v, gates = draw(4), draw(2), draw(2), torch.rand(3, 2, 4, N, 1, dtype=torch.float64, requires_grad=True)
    is_earlier = torch.arange(N // BLOCK) < ROW // BLOCK
    votes = weights(q, means(k), is_earlier).unflatten(1, (2, 2)).sum(2)
    expected = (
        gates[0] * dense(q, means(k), means(v), is_earlier)
        + gates[1] * dense(q, k, v, own_and_best_blocks(votes, 3).repeat_interleave(2, 1))
        + gates[2] * dense(q, k, v, (KEY <= ROW) & (KEY >= ROW - 5))
    )
    assert_same(page.nsa(q, k, v, gates, block=BLOCK, top=3, window=patterns.window(N, 5)), expected, [q, k, v, gates])


def test_moba(page):
    q, k, v = draw(4), draw(2), draw(2)
    keep = own_and_best_blocks(q @ means(k).repeat_interleave(2, 1).mT, 3)
    assert_same(page.moba(q, k, v, block=BLOCK, top=3), dense(q, k, v, keep), [q, k, v])


def test_video_blocks(page):
    q, k, v = draw(2), draw(2), draw(2)
    keep = best_of(means(q) @ means(k).mT, 2, lambda row: N).repeat_interleave(BLOCK, 2).repeat_interleave(BLOCK, 3)
    assert_same(page.video_blocks(q, k, v, block=BLOCK, top=2), dense(q, k, v, keep), [q, k, v])


def test_sliding_tiles(page):
    frame, *sides = (torch.cartesian_prod(*map(torch.arange, (8, 16, 16))) // 4).T
    y, x = ((side[:, None].clamp(1, 2) - side).abs() <= 1 for side in sides)
    video = page.video.double().requires_grad_()
    out = page.sparse_attention(*video[..., page.order, :], page.sliding_tiles)[..., page.order.argsort(), :]
    assert_same(out, dense(*video, (frame[:, None] == frame) & y & x), [video])


@pytest.mark.parametrize("window", [1, 6, 100])
def test_paged_decoding(page, window):
    q, pools = draw(4, rows=1), draw(2, rows=40)[:, None]
    pages, lengths = torch.tensor([[7, 3, 9], [2, -1, -1]]), torch.tensor([10, 3])
    out = page.decode(q, *pools, pages, lengths, page=4, window=window)
    for row, length in enumerate(lengths):
        places = [pages[row, token // 4] * 4 + token % 4 for token in range(length)][-window:]
        assert_close(out[row], dense(q[row, None], *pools[..., torch.stack(places), :], 1)[0])
