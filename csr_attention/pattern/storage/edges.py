"""Sorts a list of edges into CSR, by target and then by source, without waiting for the device."""

import torch
from torch import Tensor


def of_sound_edges(edge_index: Tensor, rows: int, keys: int) -> list[Tensor]:
    """`offset`, `columns` and `order`. Edges out of range give nonsense, but no value is used as an address."""
    source, target = edge_index.long().unbind()
    return _sorted(source.add(target, alpha=keys), rows, keys)


def of_edges(edge_index: Tensor, rows: int, keys: int) -> list[Tensor]:
    """`offset`, `columns`, the `places` of an origin, and `order`. Edges out of range go last, as padding."""
    source, target = edge_index.long().unbind()
    is_edge = (torch.minimum(source, target) >= 0) & (source < keys) & (target < rows)
    offset, columns, order = _sorted(source.add(target, alpha=keys).where(is_edge, rows * max(keys, 1)), rows, keys)
    return [offset, columns, order.int().where(is_edge[order], -1)[None, None], order]


def _sorted(cells: Tensor, rows: int, keys: int) -> list[Tensor]:
    cells, order = cells.sort(stable=True)
    width = max(keys, 1)
    firsts = torch.arange(0, rows * width + 1, width, device=cells.device)
    offset = torch.searchsorted(cells, firsts.view(1, 1, -1), out_int32=True)
    return [offset, (cells.view(1, 1, -1) % width).int(), order]
