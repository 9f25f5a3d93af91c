"""DeepSpeed's recipes for block layouts. With the same state of Python's `random`, they make the same layouts."""

import itertools
import random
from collections.abc import Sequence

import torch
from torch import Tensor

from ...pattern.checks import check_count, check_positive
from .overrides import check_overrides

_STEPS = (*(f"set_{kind}_layout" for kind in ("local", "global", "random", "sliding_window")), "set_global_layout_itc")


class SparsityConfig:
    """The base of the recipes. A subclass overrides `make_layout`, or `_draw` to fill one head."""

    def __init__(self, num_heads: int, block: int = 16, different_layout_per_head: bool = False) -> None:
        self.num_heads = check_positive("num_heads", num_heads)
        self.block = check_positive("block", block)
        self.different_layout_per_head = different_layout_per_head
        self.num_layout_heads = num_heads if different_layout_per_head else 1

    def setup_layout(self, seq_len: int) -> Tensor:
        """An empty layout: int64 `[num_heads, n, n]` on the CPU, where `n` is `seq_len / block`."""
        if check_count("seq_len", seq_len) % self.block:
            raise ValueError(f"seq_len must be a multiple of the block size {self.block}, got {seq_len}; pad it")
        n = seq_len // self.block
        return torch.zeros(self.num_heads, n, n, dtype=torch.int64, device="cpu")

    def check_and_propagate_first_head_layout(self, layout: Tensor) -> Tensor:
        """Copies head 0 to the others, unless each head has its own layout."""
        if not self.different_layout_per_head:
            layout[1:] = layout[0]
        return layout

    def make_layout(self, seq_len: int) -> Tensor:
        """Int64 `[num_heads, n, n]`: 1 where a block of queries attends to a block of keys."""
        check_overrides(self, SparsityConfig, _STEPS, ("make_layout", "_draw"))
        layout = self.setup_layout(seq_len)
        for head in range(self.num_layout_heads):
            self._draw(layout[head], head)
        return self.check_and_propagate_first_head_layout(layout)

    def _draw(self, blocks: Tensor, head: int) -> None:
        raise NotImplementedError("SparsityConfig has no layout of its own; use a subclass such as FixedSparsityConfig")


class DenseSparsityConfig(SparsityConfig):
    """Every block."""

    def _draw(self, blocks: Tensor, head: int) -> None:
        blocks.fill_(1)


class FixedSparsityConfig(SparsityConfig):
    """Windows of `num_local_blocks`, each with `num_global_blocks` that every row attends to.

    The global blocks are the window's last; with `num_different_global_patterns`, heads take earlier ones in turn.
    """

    def __init__(
        self,
        num_heads: int,
        block: int = 16,
        different_layout_per_head: bool = False,
        num_local_blocks: int = 4,
        num_global_blocks: int = 1,
        attention: str = "bidirectional",
        horizontal_global_attention: bool = False,
        num_different_global_patterns: int = 1,
    ) -> None:
        super().__init__(num_heads, block, different_layout_per_head)
        self.num_local_blocks = check_positive("num_local_blocks", num_local_blocks)
        self.num_global_blocks = check_positive("num_global_blocks", num_global_blocks)
        self.attention = _check_attention(attention, horizontal_global_attention)
        self.horizontal_global_attention = horizontal_global_attention
        patterns = check_positive("num_different_global_patterns", num_different_global_patterns)
        self.num_different_global_patterns = patterns
        most, rest = divmod(num_local_blocks, num_global_blocks)
        if rest:
            raise ValueError(
                f"num_global_blocks, {num_global_blocks}, must divide num_local_blocks, {num_local_blocks}"
            )
        if patterns > 1 and not different_layout_per_head:
            raise ValueError("num_different_global_patterns above 1 needs different_layout_per_head=True")
        if patterns > most:
            raise ValueError(
                f"num_different_global_patterns may be at most num_local_blocks / num_global_blocks, here {most}, "
                f"got {patterns}"
            )

    def _draw(self, blocks: Tensor, head: int) -> None:
        n, width, count = len(blocks), self.num_local_blocks, self.num_global_blocks
        _windows(blocks, [width], self.attention)
        first = width - (1 + head % self.num_different_global_patterns) * count
        whole = n - n % width
        starts = [*range(first, whole, width)] + ([min(whole + first, n - count)] if whole < n else [])
        for start in starts:
            _stripe(blocks, start, start + count, self.attention, self.horizontal_global_attention)


class VariableSparsityConfig(SparsityConfig):
    """Random blocks, windows of the listed widths (the last repeats), and global blocks at the listed places."""

    def __init__(
        self,
        num_heads: int,
        block: int = 16,
        different_layout_per_head: bool = False,
        num_random_blocks: int = 0,
        local_window_blocks: Sequence[int] = (4,),
        global_block_indices: Sequence[int] = (0,),
        global_block_end_indices: Sequence[int] | None = None,
        attention: str = "bidirectional",
        horizontal_global_attention: bool = False,
    ) -> None:
        super().__init__(num_heads, block, different_layout_per_head)
        self.num_random_blocks = check_count("num_random_blocks", num_random_blocks)
        self.local_window_blocks = [check_count("local_window_blocks", width) for width in local_window_blocks]
        if not self.local_window_blocks or self.local_window_blocks[-1] == 0:
            raise ValueError(f"local_window_blocks must end in a width of at least 1, got {self.local_window_blocks}")
        self.global_block_indices = list(global_block_indices)
        self.global_block_end_indices = _check_ends(self.global_block_indices, global_block_end_indices)
        self.attention = _check_attention(attention, horizontal_global_attention)
        self.horizontal_global_attention = horizontal_global_attention

    def _draw(self, blocks: Tensor, head: int) -> None:
        _random(blocks, self.num_random_blocks, "bidirectional")
        _windows(blocks, self.local_window_blocks, self.attention)
        for start, end in _spans(len(blocks), self.global_block_indices, self.global_block_end_indices):
            _stripe(blocks, start, end, self.attention, self.horizontal_global_attention)


class BigBirdSparsityConfig(SparsityConfig):
    """Random blocks, a sliding window, and the first `num_global_blocks` rows and columns."""

    def __init__(
        self,
        num_heads: int,
        block: int = 16,
        different_layout_per_head: bool = False,
        num_random_blocks: int = 1,
        num_sliding_window_blocks: int = 3,
        num_global_blocks: int = 1,
        attention: str = "bidirectional",
    ) -> None:
        super().__init__(num_heads, block, different_layout_per_head)
        self.num_random_blocks = check_count("num_random_blocks", num_random_blocks)
        self.num_sliding_window_blocks = check_count("num_sliding_window_blocks", num_sliding_window_blocks)
        self.num_global_blocks = check_count("num_global_blocks", num_global_blocks)
        self.attention = _check_attention(attention)

    def _draw(self, blocks: Tensor, head: int) -> None:
        _random(blocks, self.num_random_blocks, self.attention)
        _check_fits("num_global_blocks", self.num_global_blocks, blocks)
        _band_and_crosses(blocks, self.num_sliding_window_blocks, [(0, self.num_global_blocks)], self.attention)


class BSLongformerSparsityConfig(SparsityConfig):
    """A sliding window, and the whole rows and columns of the listed global blocks."""

    def __init__(
        self,
        num_heads: int,
        block: int = 16,
        different_layout_per_head: bool = False,
        num_sliding_window_blocks: int = 3,
        global_block_indices: Sequence[int] = (0,),
        global_block_end_indices: Sequence[int] | None = None,
        attention: str = "bidirectional",
    ) -> None:
        super().__init__(num_heads, block, different_layout_per_head)
        self.num_sliding_window_blocks = check_count("num_sliding_window_blocks", num_sliding_window_blocks)
        self.global_block_indices = list(global_block_indices)
        self.global_block_end_indices = _check_ends(self.global_block_indices, global_block_end_indices)
        self.attention = _check_attention(attention)

    def _draw(self, blocks: Tensor, head: int) -> None:
        spans = _spans(len(blocks), self.global_block_indices, self.global_block_end_indices)
        _band_and_crosses(blocks, self.num_sliding_window_blocks, spans, self.attention)


class LocalSlidingWindowSparsityConfig(SparsityConfig):
    """A sliding window alone."""

    def __init__(
        self, num_heads: int, block: int = 16, num_sliding_window_blocks: int = 3, attention: str = "unidirectional"
    ) -> None:
        super().__init__(num_heads, block)
        self.num_sliding_window_blocks = check_count("num_sliding_window_blocks", num_sliding_window_blocks)
        self.attention = _check_attention(attention)

    def _draw(self, blocks: Tensor, head: int) -> None:
        _band_and_crosses(blocks, self.num_sliding_window_blocks, [], self.attention)


def _windows(blocks: Tensor, widths: Sequence[int], attention: str) -> None:
    start, endless = 0, itertools.chain(widths, itertools.repeat(widths[-1]))
    while start < len(blocks):
        end = start + next(endless)
        window = blocks[start:end, start:end]
        window |= torch.ones_like(window) if attention == "bidirectional" else torch.ones_like(window).tril()
        start = end


def _stripe(blocks: Tensor, start: int, end: int, attention: str, horizontal: bool) -> None:
    blocks[0 if attention == "bidirectional" else start :, start:end] = 1
    if horizontal:
        blocks[start:end] = 1


def _band_and_crosses(blocks: Tensor, width: int, spans: Sequence[tuple[int, int]], attention: str) -> None:
    _check_fits("num_sliding_window_blocks", width, blocks)
    blocks |= torch.ones_like(blocks).tril(width // 2).triu(-(width // 2))
    for start, end in spans:
        _stripe(blocks, start, end, "bidirectional", horizontal=True)
    if attention == "unidirectional":
        blocks.tril_()


def _random(blocks: Tensor, count: int, attention: str) -> None:
    _check_fits("num_random_blocks", count, blocks)
    if attention == "unidirectional" and count > 1:
        raise ValueError(f"num_random_blocks must be 0 or 1 when unidirectional, as row 0 has one block; got {count}")
    for row in range(len(blocks)):
        blocks[row, random.sample(range(len(blocks) if attention == "bidirectional" else row + 1), count)] = 1


def _spans(n: int, starts: Sequence[int], ends: Sequence[int] | None) -> list[tuple[int, int]]:
    if ends is not None:
        return [(start, min(end, n)) for start, end in zip(starts, ends) if start < n]
    if any(start < -n for start in starts):
        raise ValueError(f"global_block_indices has {min(starts)}, but the sequence has only {n} blocks")
    return [(start % n, start % n + 1) for start in starts if start < n]


def _check_fits(name: str, count: int, blocks: Tensor) -> None:
    if count > len(blocks):
        raise ValueError(
            f"{name} is {count}, but the sequence has only {len(blocks)} blocks; lower it or the block size"
        )


def _check_ends(starts: Sequence[int], ends: Sequence[int] | None) -> list[int] | None:
    if ends is not None and (len(starts) != len(ends) or any(start >= end for start, end in zip(starts, ends))):
        raise ValueError(
            f"global_block_end_indices must hold one larger value for each of global_block_indices, {list(starts)}, "
            f"got {list(ends)}"
        )
    return None if ends is None else list(ends)


def _check_attention(attention: str, horizontal: bool = False) -> str:
    if attention not in ("bidirectional", "unidirectional"):
        raise NotImplementedError(f"attention must be 'bidirectional' or 'unidirectional', got {attention!r}")
    if horizontal and attention != "bidirectional":
        raise ValueError("horizontal_global_attention needs attention='bidirectional'")
    return attention
