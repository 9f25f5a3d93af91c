"""The planner of a key pass that scatters, for rows that pick whole tiles of keys. See kernels/plan/lists.cu."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ....call.core import Call
from ....pattern import Pattern
from ....pattern.checks import MAX_SIZE
from ....runtime.launch import Kernel
from ..functions import functions_of
from ..runs import Runs, runs_of
from .marker import has_whole_tiles
from .plan import TILE, ListedPlan, Work

OPTIONS = frozenset({"key_padding_mask", "is_causal", "query_start", "score_mod", "sink_logits"})
THREADS = 1024
CHUNK_ROWS = 16_384
"""Over all the packed heads. So many queries, gradients and float32 sums stay in L2 while their tiles run."""
SHORTEST_LIST = 8
"""A list ends by adding to its keys' sums, so chunks grow until the mean list has this many tiles."""
LONGEST_PIECE = 16
MOST_UNEVEN = 8
"""There is room for every row to be as long as the longest, which must not be more than this many times the mean."""


class Listing(NamedTuple):
    cursors: Tensor
    rows: Tensor
    pieces: Tensor
    chunks_per_pattern: int
    chunk_rows: int
    windows: int
    tiles: int
    tile_rows: int
    most_pieces: int
    longest_piece: int


LIST_ROWS = Kernel("plan/lists.cu", "list_rows", {}, (Runs, Listing))


def suits(call: Call) -> bool:
    pattern, (nnz, longest) = call.pattern, call.pattern.outline
    room = math.prod(pattern.shape[:3]) * longest
    is_plain = OPTIONS.issuperset(call.options) and not any(function.learnt for _, function, _ in functions_of(call))
    return is_plain and has_whole_tiles(pattern) and room <= min(MOST_UNEVEN * nnz, MAX_SIZE * TILE // 4)


def plan(pattern: Pattern, pack: int) -> ListedPlan:
    return pattern.derived(("listed plan", pack), lambda: _plan(pattern, pack))


def _plan(pattern: Pattern, pack: int) -> ListedPlan:
    b, h, rows, keys = pattern.shape
    windows, picks, tile_rows = -(-keys // TILE), -(-pattern.outline.longest_row // TILE), TILE // pack
    chunk_rows = min(max(CHUNK_ROWS // pack, SHORTEST_LIST * tile_rows * windows // picks), rows)
    chunks_per_pattern, lists = -(-rows // chunk_rows), min(windows, chunk_rows * picks)
    chunks, tiles = b * h * chunks_per_pattern, chunk_rows * picks // tile_rows + lists
    most_pieces = lists + tiles // LONGEST_PIECE

    cursors = torch.empty(chunks, windows, dtype=torch.int32, device=pattern.device)
    listed, pieces = cursors.new_empty(chunks * tiles, tile_rows), cursors.new_empty(chunks * most_pieces, 4)
    listing = Listing(
        cursors=cursors, rows=listed, pieces=pieces, chunks_per_pattern=chunks_per_pattern, chunk_rows=chunk_rows,
        windows=windows, tiles=tiles, tile_rows=tile_rows, most_pieces=most_pieces, longest_piece=LONGEST_PIECE,
    )  # fmt: skip
    LIST_ROWS(pattern.device, chunks, THREADS, runs=runs_of(pattern, with_lengths=False), listing=listing)
    return ListedPlan(Work(pieces, None, len(pieces), 0), 1, TILE, windows, listed)
