"""Random compact patterns, and what must hold of them."""

import random

import torch

from csr_attention import Pattern, patterns
from csr_attention.pattern import Runs


def random_ranges(m, n, device="cpu", heads=(1, 1)):
    """A pattern whose ranges are unordered, overlapping or empty, and its mask."""
    height, width = random.choice([1, 2, 4, m + 1]), random.choice([1, 1, 4])
    starts, stops = (torch.randint(n // width + 2, (2, *heads, -(-m // height), random.randrange(4))) * width).clamp(
        max=n
    )
    key = torch.arange(n)[:, None]
    lines = ((starts[..., None, :] <= key) & (key < stops[..., None, :])).any(4)
    pattern = patterns.ranges(starts.to(device), stops.to(device), n, height=height, num_queries=m)
    return pattern, lines.repeat_interleave(height, 2)[:, :, :m]


def as_entries(pattern):
    """The same pattern in CSR, which leaves `pattern` as compact as it was."""
    return Pattern(*pattern.storage.entries().tensors(), pattern.shape[3])


def is_compact(pattern):
    """Whether it holds runs, and has never spelled them out."""
    return isinstance(pattern.storage, Runs) and "indices" not in pattern.store


def assert_well_formed(pattern):
    """What kernels rely on."""
    runs = pattern.storage
    assert all(t.dtype == torch.int32 and t.is_contiguous() and t.device == pattern.device for t in runs.tensors())
    if not isinstance(runs, Runs):
        return
    assert runs.offset.shape == (*pattern.shape[:2], -(-pattern.shape[2] // runs.height) + 1)
    for offset, starts, stops in zip(*(t.flatten(0, 1).tolist() for t in runs.tensors())):
        assert offset[0] == 0 and not any(starts[offset[-1] :] + stops[offset[-1] :])
        assert all(start < stop for start, stop in zip(starts[: offset[-1]], stops))
        assert all(end % runs.width == 0 or end == runs.num_keys for end in starts + stops)
        for first, last in zip(offset, offset[1:]):
            ends = [0, *(end for run in zip(starts[first:last], stops[first:last]) for end in run), runs.num_keys]
            assert ends == sorted(ends)
