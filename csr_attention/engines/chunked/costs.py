"""What a chunk costs in time and memory. The plan follows from these figures, and so does the engine's estimate."""

import math
from typing import NamedTuple

from ...call.core import Call
from ..flops import cell_operations


class Rates(NamedTuple):
    """Seconds are for a forward and a backward."""

    band: int  # the tallest panel
    room: int  # the elements of a chunk's scores, keys and values
    chunk_seconds: float  # for starting its operations
    row_seconds: float  # for each feature of a row's query and output
    index_seconds: float  # for finding whether a cell is listed, which all its heads share
    cell_seconds: float  # for the softmax
    product_seconds: float  # for each feature of a cell's key and value
    slice_seconds: float  # for each feature of a key and value that are read in place
    gather_seconds: float  # of those that a panel gathers
    table_seconds: float  # and of those that a table gathers, or that an entry has for itself


CPU = Rates(256, 5 << 19, 700e-6, 3e-9, 3e-9, 1.8e-9, 0.048e-9, 0.6e-9, 2e-9, 5e-9)
"""Measured on two cores with AVX2."""

ACCELERATOR = Rates(2048, 1 << 25, 600e-6, 0.05e-9, 0.05e-9, 0.06e-9, 0.0005e-9, 0.02e-9, 0.06e-9, 0.1e-9)
"""Not measured, but worked out for 15 TFLOP/s, 1 TB/s and 8 microseconds a launch."""

SMALL_ROOM = 1 << 20
"""On the CPU a chunk is no larger than a dense mask, unless that would leave it less room than this."""

DROPOUT_CELLS = 8
"""Hashing a cell costs as much as the softmax of this many."""
LOOKUP_CELLS = 3
"""And so does looking one up in a bias or a mask."""
OPERATIONS_PER_CELL = 2
"""Of a function."""
TERM_COPIES = 2
"""Each term of `product_mod` counts as this many edge features, for the steps that lead to it."""

STRIP_WIDTHS = range(32, 65)
"""Narrower strips make slow products, and wider ones save nothing."""
SLIDING_TIME, SLIDING_ROOM = 0.5, 0.85
"""Where the gradients of overlapping slices add up in place: the share of a slice's time, and of a copy's room."""


def slides(copies: int, keys: int, step: int) -> bool:
    """Whether so many copies of a slice, each `step` further on, are better multiplied a strip at a time."""
    return step in STRIP_WIDTHS and 2 * step <= keys <= copies * step


class Costs(NamedTuple):
    """For one head of a pattern. A unit is the query heads that share both it and a key head."""

    rates: Rates
    units: int
    unit_heads: int
    features: int  # of a key and a value
    edge_features: int
    cell_work: int  # in softmaxes
    shares_work: bool = False  # whether some option has work for each cell, which heads share

    @staticmethod
    def of(call: Call) -> "Costs":
        (batch, heads, _, dim), (b, h, rows, keys), options = call.query.shape, call.pattern.shape, call.options
        unit_heads = math.gcd(heads // h, heads // call.key.shape[1])
        lookups = ("bias" in options) + ("attn_mask" in options)
        cell_work = 1 + DROPOUT_CELLS * ("dropout_p" in options) + LOOKUP_CELLS * lookups
        cell_work += cell_operations(call) // OPERATIONS_PER_CELL
        terms = TERM_COPIES * dim * ("product_mod" in options)
        rates, units = CPU if call.query.is_cpu else ACCELERATOR, batch * heads // (b * h * unit_heads)
        if call.query.is_cpu:
            rates = rates._replace(room=min(rates.room, max(rows * keys, SMALL_ROOM)))
        shares_work = bool(options.keys() - {"key_padding_mask"})
        features = dim + call.value.shape[3]
        return Costs(rates, units, unit_heads, features, call.edge_features + terms, cell_work, shares_work)

    def elements(self, rows: int) -> int:
        """What one unit holds for a key that `rows` rows share."""
        return rows * self.unit_heads * (1 + self.edge_features) + self.features

    def most_keys(self, rows: int) -> int:
        return max(self.rates.room // self.elements(rows), 1)

    def most_units(self, rows: int, keys: int) -> int:
        """A power of two, since threads share out whole matrices."""
        return 1 << max(self.most_keys(rows) // keys, 1).bit_length() - 1

    def most_copies(self, rows: int, keys: int, step: int) -> int:
        """Of a panel in one block. Copies take the place of units, unless those share the work of some option."""
        is_shared = self.unit_heads > 1 or (self.shares_work and self.units > 1)
        more = self.most_units(rows, int(keys * SLIDING_ROOM))
        return 1 if is_shared else more if slides(more, keys, step) else self.most_units(rows, keys)

    def least_seconds(self, rows: int) -> float:
        """Whatever the rows list."""
        return self.rates.chunk_seconds + rows * self.units * self.unit_heads * self.features * self.rates.row_seconds

    def panel_seconds(self, rows: int, keys: int, *, is_gathered: bool, recurs: bool = False) -> float:
        """A panel that recurs shares a block, and the finding of its cells, with its copies."""
        chunks: float = -(-self.units // self.most_units(rows, keys)) * -(-keys // self.most_keys(rows))
        reading, shared = self.rates.gather_seconds if is_gathered else self.rates.slice_seconds, 0.0
        if recurs and keys <= self.most_keys(rows):
            step = 0 if is_gathered else rows
            copies = self.most_copies(rows, keys, step)
            chunks = chunks if copies == 1 else self.units / copies
            shared = rows * self.rates.index_seconds
            reading *= SLIDING_TIME if slides(copies, keys, step) else 1
        return chunks * self.rates.chunk_seconds + keys * (self._key_seconds(rows, reading) - shared)

    def table_seconds(self, entries: int) -> float:
        """Tables take rows from anywhere, so they are always full."""
        starting = self.units / self.most_keys(1) * self.rates.chunk_seconds
        return entries * (starting + self._key_seconds(1, self.rates.table_seconds))

    def _key_seconds(self, rows: int, reading: float) -> float:
        rates = self.rates
        cell = self.cell_work * rates.cell_seconds + self.features * rates.product_seconds
        cell += self.edge_features * rates.table_seconds
        return rows * rates.index_seconds + self.units * (rows * self.unit_heads * cell + self.features * reading)
