"""Runs `sparse_attention` on DTensors sharded by batch or head: each rank attends over its own block of both.

Nothing here imports `torch.distributed.tensor` until a DTensor arrives, by which time the caller has.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..call import checks
from ..call.core import DENSE, Call
from ..call.dropout import forked
from ..call.functions import SIGNATURES, renumbered
from ..call.layouts import is_node_major, working_dtype
from ..call.options import FUNCTIONS, OPTIONS, mapped
from ..call.projection import EdgeProjection
from ..pattern import Pattern, Runs
from .prepared import check_call

_DIMS = {
    **dict.fromkeys(DENSE, ("batch", "heads", "length", "dim")),
    **dict.fromkeys(("offset", "columns"), ("batch", "heads", "length")),
    **{name: option.dims for name, option in OPTIONS.items()},
}


def block_of(query: Any, key: Any, value: Any) -> "Block | None":
    """This rank's share of the call; None unless an operand is a DTensor."""
    plain = type(query) is Tensor and type(key) is Tensor and type(value) is Tensor
    if plain or not (_is_dtensor(query) or _is_dtensor(key) or _is_dtensor(value)):
        return None
    return Block(query, key, value)


def _is_dtensor(value: Any) -> bool:
    return isinstance(value, Tensor) and hasattr(value, "device_mesh")


def empty_results(call: Call) -> tuple[Tensor, Tensor]:
    """Empty results that depend on every operand, so that this rank's backward joins the sums of their gradients."""
    query, value = call.query, call.value
    tie = torch.stack([t.sum(dtype=working_dtype(query.dtype)) for t in call.operands.values()]).sum()
    return tie.to(value.dtype).expand(*query.shape[:3], value.shape[3]), tie.expand(query.shape[:3])


class Block:
    """The batch elements and heads that this rank computes, which the query's placements decide."""

    def __init__(self, query: Any, key: Any, value: Any) -> None:
        for name, tensor in (("query", query), ("key", key), ("value", value)):
            _check_operand(name, tensor, query)
        self.mesh, self.placements = query.device_mesh, query.placements
        self.node_major = is_node_major(query)
        batch = checks.common_size("batch sizes", query=query.shape[0], key=key.shape[0], value=value.shape[0])
        self.sizes = (batch, query.shape[1])
        self.starts, self.stops, self.shards = [0, 0], list(self.sizes), [1, 1]
        self.number = 0  # equal on ranks that compute the same block
        for axis, placement in enumerate(self.placements):
            if placement.is_shard():
                dim, count, index = placement.dim, self.mesh.size(axis), self.mesh.get_coordinate()[axis]
                start, stop = self.starts[dim], self.stops[dim]
                chunk = (stop - start + count - 1) // count  # as torch.chunk cuts
                self.starts[dim] = min(start + index * chunk, stop)
                self.stops[dim] = min(self.starts[dim] + chunk, stop)
                self.shards[dim] *= count
                self.number = self.number * count + index
        self.is_empty = self.starts[0] == self.stops[0] or self.starts[1] == self.stops[1]

    def check_call(
        self, query: Any, key: Any, value: Any, offset: Any, columns: Any, scale: Any, options: Mapping[str, Any]
    ) -> Call:
        """As `prepared.check_call`, on this block's share of each argument."""
        given = {"query": query, "key": key, "value": value, "offset": offset, "columns": columns}
        local = {name: self._local(name, argument) for name, argument in given.items()}
        call = check_call(**local, scale=scale, options=mapped(self._local_option, options))
        functions = {
            name: function.with_tensors([self._gathered(name, tensor) for tensor in function.tensors])
            for name, function in call.options.items()
            if name in FUNCTIONS
        }
        return call.having(dropout_p=forked(call.options.get("dropout_p"), self.number), **functions)

    def assemble(self, out: Tensor, lse: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Every rank's results, as DTensors."""
        return self._whole(out, node_major=self.node_major), None if lse is None else self._whole(lse, node_major=False)

    def _local_option(self, name: str, option: Any) -> Any:
        if name in FUNCTIONS and callable(option):
            return renumbered(option, SIGNATURES[name], b=lambda b: b + self.starts[0], h=lambda h: h + self.starts[1])
        if isinstance(option, EdgeProjection):
            features, *others = option.tensors
            if isinstance(features, Tensor) and features.dim() == 3:
                features = self._local("edge_key", features[:, None])[:, 0]
            else:
                features = self._gathered(name, features)
            return EdgeProjection(features, *[self._own_heads(name, tensor) for tensor in others])
        if name == "sink_logits" and isinstance(option, Tensor):
            checks.check_broadcasts(name, option, self.sizes[1:], "[heads]")
            return self._own_heads(name, option.expand(self.sizes[1]))
        return self._local(name, option)

    def _own_heads(self, name: str, tensor: Any) -> Any:
        """This block's share of a small tensor whose first dimension runs over the heads."""
        if not isinstance(tensor, Tensor) or tensor.dim() == 0:
            return tensor  # for the checks to refuse
        each, rest = divmod(tensor.shape[0], max(self.sizes[1], 1))
        if rest:
            raise ValueError(f"{name} has {tensor.shape[0]} outputs for {self.sizes[1]} heads; pass it whole")
        return self._gathered(name, tensor)[each * self.starts[1] : each * self.stops[1]]

    def _gathered(self, name: str, tensor: Any) -> Any:
        """Whole and plain. The ranks' gradients add up."""
        is_shared = _is_dtensor(tensor) or (isinstance(tensor, Tensor) and tensor.requires_grad)
        return self._to_local(name, tensor, []) if is_shared else tensor

    def _local(self, name: str, argument: Any) -> Any:
        """What this block needs of one argument. One that is not a DTensor describes the whole call."""
        if isinstance(argument, Pattern):
            return self._local_pattern(argument)
        if not isinstance(argument, Tensor):
            return argument
        dims = _DIMS[name]
        leading = sum(dim in ("batch", "heads") for dim in dims)
        sizes = argument.shape[:leading] if argument.dim() == len(dims) else ()
        self._check_sizes(name, sizes)
        cut: list[int] = []
        if _is_dtensor(argument) or argument.requires_grad:
            cut = [dim for dim, size in enumerate(sizes) if self._cuts_alike(dim, size)]
            argument = self._to_local(name, argument, cut)
        for dim, size in enumerate(sizes):
            if dim not in cut and size != 1:
                argument = argument[(slice(None),) * dim + (self._needed(dim, size),)]
        return argument

    def _whole(self, result: Tensor, *, node_major: bool) -> Tensor:
        """The DTensor of every rank's `result`. Its shards may be uneven, so its layout has to be spelled out."""
        from torch.distributed.tensor import DTensor

        shape = torch.Size([*self.sizes, *result.shape[2:]])
        stride = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
        if node_major:
            result = result.transpose(1, 2).contiguous().transpose(1, 2)
            stride[1:3] = shape[3], shape[1] * shape[3]
        else:
            result = result.contiguous()
        return DTensor.from_local(result, self.mesh, self.placements, shape=shape, stride=tuple(stride))

    def _check_sizes(self, name: str, sizes: Any) -> None:
        if len(sizes) > 0 and sizes[0] not in (1, self.sizes[0]):
            raise ValueError(
                f"{name} has batch size {sizes[0]} but the call has {self.sizes[0]} over all ranks; pass it whole, "
                "or as a DTensor"
            )
        if len(sizes) > 1:
            checks.check_divides(name, sizes[1], self.sizes[1])

    def _cuts_alike(self, dim: int, size: int) -> bool:
        """Whether sharding `size` batch elements or heads like the query gives every rank just those that it needs."""
        return size == self.sizes[dim] or size % self.shards[dim] == 0

    def _to_local(self, name: str, tensor: Any, cut: list[int]) -> Tensor:
        """The shard along the dimensions in `cut`, whole along the others, where the ranks' gradients add up."""
        from torch.distributed.tensor import DTensor, Partial, Replicate

        if not _is_dtensor(tensor):
            tensor = DTensor.from_local(tensor, self.mesh, [Replicate()] * self.mesh.ndim)
        _check_mesh(name, tensor, self.mesh)
        shared = [p.is_shard() and p.dim not in cut for p in self.placements]
        placements = [Replicate() if is_shared else p for p, is_shared in zip(self.placements, shared)]
        grad_placements = [Partial() if is_shared else p for p, is_shared in zip(self.placements, shared)]
        return tensor.redistribute(placements=placements).to_local(grad_placements=grad_placements)

    def _needed(self, dim: int, size: int) -> slice | list[int]:
        """Which of `size` elements serve this block, when each serves a run of the call's batch or heads."""
        start, stop, run = self.starts[dim], self.stops[dim], self.sizes[dim] // size
        if start == stop:
            return slice(0, 0)
        if start // run == (stop - 1) // run or start % run == stop % run == 0:
            return slice(start // run, (stop - 1) // run + 1)
        return [head // run for head in range(start, stop)]  # the block splits runs unevenly

    def _local_pattern(self, pattern: Pattern) -> Pattern:
        self._check_sizes("the pattern passed as offset", pattern.shape[:2])
        if all(size == 1 or shards == 1 for size, shards in zip(pattern.shape, self.shards)):
            return pattern

        # Slots stay where they are, padding included, so per-entry arguments still line up.
        def as_entries() -> Pattern:
            offset, columns = self._local("offset", pattern.offset), self._local("columns", pattern.columns)
            return Pattern(offset, columns, pattern.shape[3])

        def as_stored() -> Pattern:
            if not isinstance(runs := pattern.storage, Runs):
                return as_entries()
            return Pattern._of(runs.some_heads(lambda tensor: self._local("offset", tensor)))

        if torch.compiler.is_compiling():
            return as_entries()
        return pattern.derived(("block", *self.sizes, *self.starts, *self.stops), as_stored)


def _check_operand(name: str, tensor: Any, query: Any) -> None:
    from torch.distributed.tensor import Shard

    if not _is_dtensor(tensor):
        raise TypeError(
            f"query, key and value must all be DTensors if one is, but {name} is a {type(tensor).__name__}; "
            f"use DTensor.from_local({name}, ...), or .to_local() on the others"
        )
    checks.check_dense(name, tensor)
    _check_mesh(name, tensor, query.device_mesh)
    if not all(p.is_replicate() or (type(p) is Shard and p.dim in (0, 1)) for p in tensor.placements):
        raise ValueError(
            f"{name} must be replicated or sharded by batch or heads, got {tensor.placements}; redistribute it, "
            "or shard along the length with csr_attention.distributed.sparse_attention"
        )


def _check_mesh(name: str, tensor: Any, mesh: Any) -> None:
    if tensor.device_mesh != mesh:
        raise ValueError(f"{name} is on {tensor.device_mesh} but query is on {mesh}; use one mesh for both")
