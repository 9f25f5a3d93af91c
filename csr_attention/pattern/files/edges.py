"""From a file's edges, in text or in arrays, to a pattern."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from ..checks import MAX_SIZE
from ..edge_lists import check_edges
from ..origin import implied
from ..storage.edges import of_sound_edges
from ..storage.entries import Entries
from .options import Options
from .saved import Loaded


@dataclass
class Edges:
    """Unchecked node numbers, and what the file says about them. `place` names an edge in a message."""

    RULE = f"nodes must be whole numbers from 0 to {MAX_SIZE - 1:,}, written in full and without thousands separators"

    sources: np.ndarray
    targets: np.ndarray
    place: Callable[[int], str] = "edge {}".format
    is_symmetric: bool = False
    is_bipartite: bool = False
    num_nodes: int | None = None

    def sorted(self, options: Options) -> Loaded:
        if options.drop_zeros:
            raise ValueError("drop_zeros applies to matrices, but these are edges, whose weights are not read")
        if options.num_queries is None and options.num_keys is not None and not self.is_bipartite:
            raise ValueError("an edge list takes num_keys only together with num_queries")
        options.check_claim("it", 0, 0, len(self.sources))
        nodes = np.stack([self.sources, self.targets])
        self._refuse((nodes < 0) | (nodes >= MAX_SIZE) | (nodes != np.trunc(nodes)), f"is refused: {self.RULE}")
        nodes = nodes.astype(np.int64) - options.first_index
        self._refuse(nodes < 0, f"has a node below first_index={options.first_index}")
        n, m = (nodes.max(1, initial=-1) + 1).tolist()
        m = _first_given(self.num_nodes, options.num_queries, m if self.is_bipartite else max(m, n))
        n = _first_given(self.num_nodes, options.num_keys, n if self.is_bipartite else m)
        self._refuse(nodes >= [[n], [m]], f"does not fit num_queries={m} targets and num_keys={n} sources")
        is_blamed = self.num_nodes is None and nodes.size and not options.allows(m, n, nodes.shape[1])
        options.check_claim(self.place(int(nodes.max(0).argmax())) if is_blamed else "it", m, n, nodes.shape[1])
        given = torch.arange(nodes.shape[1])
        if _first_given(options.symmetric, self.is_symmetric):
            if m != n or self.is_bipartite:
                raise ValueError(f"symmetric=True needs one set of nodes, but there are {m} queries and {n} keys")
            lone = np.flatnonzero(~np.isin(nodes[0] * n + nodes[1], nodes[1] * n + nodes[0]))
            nodes, given = np.hstack([nodes, nodes[::-1, lone]]), torch.cat([given, torch.from_numpy(lone)])
        offset, columns, order = of_sound_edges(*check_edges(torch.from_numpy(nodes), m, n))
        order = given[order]
        return Loaded(Entries(offset, columns, n), order, implied(order))

    def _refuse(self, is_wrong: np.ndarray, reason: str) -> None:
        if is_wrong.any():
            raise ValueError(f"{self.place(int(is_wrong.any(0).argmax()))} {reason}")


def _first_given(*values: int | None) -> int:
    return next(value for value in values if value is not None)
