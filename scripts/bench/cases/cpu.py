"""Cases that are sized for a few cores, in float32. Their patterns come from the library's builders."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from csr_attention import Pattern, patterns

from ..case import Case, Entry, Layout, Maker, NotInstalled, Setup
from ..ours import kept
from ..peers import pytorch
from ..reference import Rule, by_rule
from .patterns import band_rule, documents_rule
from .workloads import from_file

LAYOUT = Layout(1, 8, 64, dtype=torch.float32)
TOKENS = 4096
BESIDE = ("staged", "chunked", "sdpa-cpu", "sdpa-efficient")


def _case(s: Setup, n: int, build: Callable[[], Pattern], rule: Rule, layout: Layout = LAYOUT) -> Case:
    qkv, places = s.draw(layout, n), torch.arange(n, device=s.device)
    others: dict[str, Maker] = {
        name: partial(pytorch.masked, qkv, lambda: rule(places[:, None], places)[None, None], backend)
        for name, backend in pytorch.MASKED_BACKENDS.items()
    }
    return Case(qkv, by_rule(qkv, rule), lambda engine: kept(qkv, build(), engine), others)


def window(width: int, s: Setup, tokens: int = TOKENS, heads: int = LAYOUT.heads) -> Case:
    n = s.rows(tokens, tokens)
    build = partial(patterns.window, n, width - 1, device=s.device)
    return _case(s, n, build, band_rule(width - 1), replace(LAYOUT, heads=heads))


def documents(s: Setup) -> Case:
    """Packed causal documents of 1,024 tokens."""
    n = s.rows(TOKENS, TOKENS, 1024)
    length = min(n, 1024)
    lengths = torch.full((n // length,), length, device=s.device)
    build = partial(patterns.documents, lengths.tolist(), causal=True, device=s.device)
    case = _case(s, n, build, documents_rule(lengths))
    case.others["sdpa-each"] = lambda: pytorch.each_document(case.inputs, length)
    return case


def quickstart(s: Setup) -> Case:
    """What `python -m csr_attention` runs on the CPU: 64 keys on each side, and 8 global tokens."""
    n, band = s.rows(TOKENS, TOKENS), band_rule(64, 64)
    build = partial(patterns.longformer, n, 64, global_tokens=8, device=s.device)
    return _case(s, n, build, lambda i, j: band(i, j) | (i < 8) | (j < 8))


def tolokers(s: Setup) -> Case:
    if s.data is None or not (path := s.data / "tolokers.npz").is_file():
        raise NotInstalled("it needs --data, a folder that holds tolokers.npz")
    return from_file(str(path), replace(LAYOUT, dim=32, node_major=True), s)


ENTRIES = {
    "window-256": Entry("cpu", partial(window, 256), BESIDE),
    "window-1024": Entry("cpu", partial(window, 1024), BESIDE),
    "documents-1024": Entry("cpu", documents, (*BESIDE, "sdpa-each")),
    "tolokers": Entry("cpu", tolokers, (*BESIDE, "scatter")),
    "window-512-long": Entry("cpu", partial(window, 512, tokens=262_144, heads=1), ("staged",)),
    "quickstart": Entry("cpu", quickstart, BESIDE),
}
