"""Jobs on sequences as users run them: with their options, their head sizes, and a new pattern where they have one.

Each job states our call once, in `attend`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask
from torch.nn.functional import scaled_dot_product_attention

from csr_attention import Pattern, patterns, sparse_attention

from ..case import Case, Contestant, Entry, Layout, Maker, Setup, by_autograd
from ..ours import anew, kept
from ..peers.cudnn import frontend
from ..peers.flex import SMALL_BACKWARD, band_mask, flex
from ..peers.pytorch import dense, flash
from ..peers.specialists import fla
from ..reference import Rule, attention, by_rule, scaled_product
from .patterns import band_rule, documents_rule
from .workloads import WORKLOADS

BLOCK = 128
DOCUMENT_LENGTHS = (1400, 7800, 300, 4600, 2500, 8100, 820, 3600, 1848, 1800)


def causal(s: Setup) -> Case:
    """Plain causal attention: what the other layers of a hybrid model run."""
    n = s.rows(16_384, 1024, BLOCK)
    qkv = s.draw(Layout(1, 16, 128), n)

    def attend(engine: str) -> Contestant:
        return kept(qkv, patterns.causal(n, device=s.device), engine)

    return Case(qkv, by_rule(qkv, band_rule(n)), attend, {"dense": lambda: dense(qkv, is_causal=True)})


def alibi(s: Setup, cap: float | None = None) -> Case:
    """A causal window of 1,024 with a slope for each head, and perhaps Gemma 2's soft cap."""
    slopes = 2 ** (torch.arange(1, 17, device=s.device) / -2)

    def score_mod(score: Tensor, b: Any, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return (score if cap is None else cap * torch.tanh(score / cap)) + slopes[h] * (j - i)

    return _modified_window(s, score_mod)


def relative_table(s: Setup) -> Case:
    """The same window, with a learnt bias for each head and distance."""
    table = torch.randn(16, 1024, device=s.device, requires_grad=True)
    return _modified_window(s, lambda score, b, h, i, j: score + table[h, (i - j).clamp(0, 1023)], table)


def _modified_window(s: Setup, score_mod: Callable[..., Tensor], *learnt: Tensor) -> Case:
    n = s.rows(16_384, 1024, BLOCK)
    qkv = s.draw(Layout(1, 16, 128), n)

    def attend(engine: str) -> Contestant:
        return kept(qkv, patterns.window(n, 1023, device=s.device), engine, learnt=learnt, score_mod=score_mod)

    def by_flex() -> Contestant:
        options = SMALL_BACKWARD if learnt else None
        return flex(qkv, band_mask(n, 1023, 0, s.device), learnt=learnt, score_mod=score_mod, kernel_options=options)

    formula = by_rule(qkv, band_rule(1023), _on_dense_scores(score_mod))
    return Case([*qkv, *learnt], formula, attend, {"flex": by_flex})


def bigbird_bias(s: Setup, *, is_learnt: bool) -> Case:
    """The workload bigbird, with a bias for each head and entry. The batch shares it."""
    problem = WORKLOADS["bigbird"].problem(s)
    (qkv, n), ((rows, columns),) = (problem.qkv, problem.num_keys), problem.pairs()
    bias, cells = torch.randn(1, problem.heads, len(rows), device=s.device, requires_grad=is_learnt), rows * n + columns
    learnt = [bias] if is_learnt else []

    def attend(engine: str) -> Contestant:
        return kept(qkv, Pattern(problem.offset, problem.columns, n), engine, learnt=learnt, bias=bias)

    def score(q: Tensor, k: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return scaled_product(q, k) + bias[:, :, torch.searchsorted(cells, i * n + j).clamp(max=len(cells) - 1)]

    return Case([*qkv, *learnt], attention(qkv, problem.counts, score), attend, {}, problem.longest_row)


def graph_small_function(s: Setup) -> Case:
    """The workload graph-small, which the host bounds, with a function of five operations."""
    problem = WORKLOADS["graph-small"].problem(s)
    qkv, gains = problem.qkv, torch.rand(problem.heads, device=s.device) + 0.5

    def score_mod(score: Tensor, b: Any, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return 5 * torch.tanh(score * gains[h] / 5)

    def attend(engine: str) -> Contestant:
        return kept(qkv, Pattern(problem.offset, problem.columns, problem.num_keys), engine, score_mod=score_mod)

    return Case(qkv, attention(qkv, problem.counts, _on_dense_scores(score_mod)), attend, {}, problem.longest_row)


def _on_dense_scores(score_mod: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def score(q: Tensor, k: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return score_mod(scaled_product(q, k), 0, torch.arange(q.shape[1], device=q.device)[:, None, None], i, j)

    return score


def longformer_dropout(s: Setup) -> Case:
    """Fine-tuning an encoder: 256 keys on each side, padded batches, dropout 0.1. Flash ignores the padding."""
    n, band = s.rows(4096, 512, BLOCK), band_rule(256, 256)
    qkv = s.draw(Layout(8, 12, 64), n)
    keep = torch.arange(n, device=s.device) < torch.randint(n * 3500 // 4096, n + 1, (8, 1), device=s.device)

    def attend(engine: str) -> Contestant:
        return kept(qkv, patterns.window(n, 256, 256, device=s.device), engine, key_padding_mask=keep, dropout_p=0.1)

    def unpadded() -> Contestant:
        return flash(qkv, 256, 256, dropout=0.1)._replace(formula=by_rule(qkv, band))

    return Case(qkv, by_rule(qkv, lambda i, j: band(i, j) & keep[:, None, None]), attend, {"flash": unpadded})


def gemma(s: Setup) -> Case:
    """Gemma 3's local layers: a window of 1,024 at head dimension 256."""
    n = s.rows(16_384, 1024, BLOCK)
    qkv = s.draw(Layout(1, 16, 256, kv_heads=8), n)

    def attend(engine: str) -> Contestant:
        return kept(qkv, patterns.window(n, 1023, device=s.device), engine)

    others: dict[str, Maker] = {
        "flash": lambda: flash(qkv, 1023, 0),
        "flex": lambda: flex(qkv, band_mask(n, 1023, 0, s.device)),
        "cudnn-frontend": lambda: frontend(qkv, 1023),
    }
    return Case(qkv, by_rule(qkv, band_rule(1023)), attend, others)


def window_tf32(s: Setup) -> Case:
    """float32 under `torch.set_float32_matmul_precision("high")`."""
    n = s.rows(16_384, 1024, BLOCK)
    qkv = s.draw(Layout(2, 8, 64, dtype=torch.float32), n)

    def attend(engine: str) -> Contestant:
        return kept(qkv, patterns.window(n, 256, 256, device=s.device), engine)

    others: dict[str, Maker] = {"flex": lambda: flex(qkv, band_mask(n, 256, 256, s.device))}
    return Case(qkv, by_rule(qkv, band_rule(256, 256)), attend, others, tf32=True)


def long_window(s: Setup) -> Case:
    """262,144 tokens with a window of 4,096, from nothing: the first step of a new length."""
    n = s.rows(262_144, 2048, BLOCK)
    qkv = s.draw(Layout(1, 8, 128, kv_heads=2), n)

    def attend(engine: str) -> Contestant:
        return anew(qkv, lambda: patterns.window(n, 4095, device=s.device), engine)

    others: dict[str, Maker] = {"flash": lambda: flash(qkv, 4095, 0), "cudnn-frontend": lambda: frontend(qkv, 4095)}
    return Case(qkv, by_rule(qkv, band_rule(4095)), attend, others)


def packed(s: Setup) -> Case:
    """Packed causal documents, whose lengths are new in every batch."""
    usual = sum(DOCUMENT_LENGTHS)
    n = s.rows(usual, 2048, BLOCK)
    lengths = [length * n // usual for length in DOCUMENT_LENGTHS]
    lengths[-1] += n - sum(lengths)
    qkv, on_device = s.draw(Layout(1, 32, 128, kv_heads=8), n), torch.tensor(lengths, device=s.device)

    def attend(engine: str) -> Contestant:
        return anew(qkv, lambda: patterns.documents(lengths, causal=True, device=s.device), engine)

    others: dict[str, Maker] = {
        "flash": lambda: flash(qkv, lengths=on_device),
        "cudnn-frontend": lambda: frontend(qkv, lengths=on_device),
    }
    return Case(qkv, by_rule(qkv, documents_rule(on_device)), attend, others)


def video_blocks(s: Setup) -> Case:
    """Video diffusion: each block of 128 queries picks an eighth of the key blocks, per head, anew on every step."""
    n = s.rows(32_768, 2048, BLOCK)
    qkv, side = s.draw(Layout(1, 12, 128), n), n // BLOCK
    ranked, picks = torch.rand(1, 12, side, side, device=s.device).argsort(-1).int(), max(side // 8, 1)
    layout, counts = ranked.argsort(-1) < picks, ranked.new_full((1, 12, side), picks)

    def attend(engine: str) -> Contestant:
        return anew(qkv, lambda: patterns.blocks(ranked[..., :picks], BLOCK, num_keys=n, check=False), engine)

    others: dict[str, Maker] = {
        "flex": lambda: flex(qkv, lambda: BlockMask.from_kv_blocks(counts * 0, ranked, counts, ranked)),
        "dense": lambda: dense(qkv),
    }
    return Case(qkv, by_rule(qkv, lambda i, j: layout[:, :, i // BLOCK, j // BLOCK]), attend, others)


def nsa_blocks(s: Setup) -> Case:
    """Native sparse attention: each token picks 16 earlier blocks of 64 keys, per key head, anew on every step."""
    n = s.rows(32_768, 1024, BLOCK)
    qkv, side = s.draw(Layout(1, 32, 128, kv_heads=2), n), n // 64
    is_later = torch.arange(side, device=s.device) > torch.arange(n, device=s.device)[:, None] // 64
    best = torch.rand(1, 2, n, side, device=s.device).masked_fill(is_later, -1).topk(min(16, side))
    table = best.indices.masked_fill(best.values < 0, -1)

    def attend(engine: str) -> Contestant:
        return anew(qkv, lambda: patterns.blocks(table, (1, 64), num_keys=n, check=False), engine, is_causal=True)

    def rule(i: Tensor, j: Tensor) -> Tensor:
        return (table[:, :, i] == (j // 64)[:, None]).any(-1) & (j <= i)

    others: dict[str, Maker] = {"dense": lambda: dense(qkv, is_causal=True), "fla": lambda: fla(qkv, table, 64)}
    return Case(qkv, by_rule(qkv, rule), attend, others)


def latent_top_k(s: Setup) -> Case:
    """DeepSeek's sparse attention: 64 heads share one latent row of 576, whose first 512 are the value; 2,048 keys."""
    n = s.rows(8192, 512, BLOCK)
    inputs = query, latent = s.draw(Layout(1, 64, 576, kv_heads=1), n // 8, n)[:2]
    table = torch.rand(n // 8, n, device=s.device).topk(min(2048, n // 4)).indices

    def attend(engine: str) -> Contestant:
        def call(q: Tensor, kv: Tensor) -> Tensor:
            return sparse_attention(q, kv, kv[..., :512], patterns.top_k(table, n), engine=engine)

        return by_autograd(call, inputs)

    def gathered(q: Tensor, kv: Tensor) -> Tensor:
        rows = kv[0, 0, table]
        return ((q[0].transpose(0, 1) @ rows.mT * 576**-0.5).softmax(-1) @ rows[..., :512]).transpose(0, 1)[None]

    formula = by_rule([query, latent, latent[..., :512]], _table_rule(table[None, None]))
    return Case(inputs, formula, attend, {"gathered": lambda: by_autograd(gathered, inputs)})


def decode(s: Setup) -> Case:
    """One new token for 16 sequences of 32,768; each key head reads 2,048 chosen keys. Forward only."""
    n = s.rows(32_768, 1024, BLOCK)
    qkv = [t.detach() for t in s.draw(Layout(16, 32, 128, kv_heads=8), 1, n)]
    table = torch.rand(16, 8, 1, n, device=s.device).topk(min(2048, n // 16)).indices
    index = table.mT.expand(-1, -1, -1, 128)

    def attend(engine: str) -> Contestant:
        return anew(qkv, lambda: patterns.top_k(table, n, check=False), engine)

    def gathered(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return scaled_dot_product_attention(q, k.gather(2, index), v.gather(2, index), enable_gqa=True)

    others: dict[str, Maker] = {
        "kept": lambda: kept(qkv, patterns.top_k(table, n)),
        "gathered": lambda: by_autograd(gathered, qkv),
        "dense": lambda: dense(qkv),
    }
    return Case(qkv, by_rule(qkv, _table_rule(table)), attend, others)


def _table_rule(table: Tensor) -> Rule:
    """For `[b, h, M, K]` keys."""

    def rule(i: Tensor, j: Tensor) -> Tensor:
        keys = table[:, :, i.flatten()]
        return keys.new_zeros(*keys.shape[:3], len(j), dtype=torch.bool).scatter_(3, keys, True)

    return rule


ENTRIES = {
    "causal": Entry("jobs", causal, ("dense",), "dense"),
    "alibi": Entry("jobs", alibi, ("flex",), "flex"),
    "longformer-dropout": Entry("jobs", longformer_dropout, ("flash",), "flash"),
    "gemma": Entry("jobs", gemma, ("flash", "flex", "cudnn-frontend"), "flash"),
    "window-tf32": Entry("jobs", window_tf32, ("flex",), "flex"),
    "long-window": Entry("jobs", long_window, ("flash", "cudnn-frontend"), "flash"),
    "packed": Entry("jobs", packed, ("flash", "cudnn-frontend"), "flash"),
    "video-blocks": Entry("jobs", video_blocks, ("flex", "dense"), "flex"),
    "nsa-blocks": Entry("jobs", nsa_blocks, ("dense", "fla"), "dense"),
    "latent-top-k": Entry("jobs", latent_top_k, ("gathered",), "gathered"),
    "decode": Entry("jobs", decode, ("kept", "gathered", "dense"), "gathered"),
    "alibi-softcap": Entry("options", partial(alibi, cap=50.0), ("flex",), "flex"),
    "relative-table": Entry("options", relative_table, ("flex",), "flex"),
    "bigbird-bias": Entry("options", partial(bigbird_bias, is_learnt=False), ()),
    "bigbird-learnt": Entry("options", partial(bigbird_bias, is_learnt=True), ()),
    "graph-small-mod": Entry("options", graph_small_function, ()),
}
