"""Dresses the distributed call as a single-process one, so that the usual comparison with dense float64 applies."""

import torch
import torch.distributed as dist
from reference import assert_agrees, leaves_of, with_leaves

from csr_attention import EdgeProjection, Pattern, distributed
from csr_attention.pattern.storage.csr import per_head


def share(counts):
    """This rank's slice, given every rank's count."""
    start = sum(counts[: dist.get_rank()])
    return slice(start, start + counts[dist.get_rank()])


def shard(pattern, row_counts, key_counts=None):
    num_local_keys = None if key_counts is None else key_counts[dist.get_rank()]
    return distributed.ShardedPattern(pattern[share(row_counts)], num_local_keys=num_local_keys)


def local_arguments(arguments, row_counts, key_counts, compact=None):
    """This rank's share of the arguments of a whole call. `compact` is its pattern as runs."""
    arguments, rows, keys = dict(arguments), share(row_counts), share(key_counts)
    pattern = Pattern(arguments.pop("offset"), arguments.pop("columns"), sum(key_counts))
    slots = torch.arange(pattern[rows].num_slots, device=pattern.device)
    slots = (pattern.offset[..., rows.start, None] + slots).clamp(max=pattern.num_slots - 1)
    is_shared = arguments.get("edge_value") is arguments.get("edge_key")
    for name, x in arguments.items():
        if name in ("key", "value"):
            arguments[name] = x[:, :, keys]
        elif name == "key_padding_mask":
            arguments[name] = x[:, keys]
        elif name == "query" or (name == "attn_mask" and x.shape[-2] > 1):
            arguments[name] = x[..., rows, :]
        elif name == "edge_value" and is_shared:
            arguments[name] = arguments["edge_key"]
        elif isinstance(x, EdgeProjection):  # whose features serve all heads, so these must start alike
            features = x.features[(None,) * (3 - x.features.dim())][:, None]
            arguments[name] = EdgeProjection(_entries(features, slots[:, :1], 1)[:, 0], x.weight, x.bias)
        elif name in ("bias", "edge_key", "edge_value"):
            arguments[name] = _entries(x, slots, arguments["query"].shape[1])
    return {**arguments, "sharded": shard(pattern if compact is None else compact, row_counts, key_counts)}


def _entries(values, slots, heads):
    if values.dim() == 1 and slots.shape[:2] == (1, 1):
        return values[slots[0, 0]]
    values, index = values[None, None] if values.dim() == 1 else values, per_head(slots, heads)
    return values.take_along_dim(index[..., None] if values.dim() == 4 else index, 2)


def assert_sharded_agrees(problem, row_counts, key_counts, engine="auto", compact=None, **tolerances):
    def whole(**arguments):
        leaves = leaves_of(arguments)
        arguments = with_leaves(arguments, dict(zip(leaves, _SumGradients.apply(*leaves.values()))))
        local = local_arguments(arguments, row_counts, key_counts, compact)
        results = distributed.sparse_attention(**local, return_lse=True, engine=engine)
        return [_JoinRows.apply(result, row_counts) for result in results]

    assert_agrees(whole, *problem, **tolerances)


def summed(tensor):
    """The sum over all ranks."""
    total = tensor.detach().to("cpu" if dist.get_backend() == "gloo" else tensor.device, torch.float64, copy=True)
    total = total.contiguous()
    dist.all_reduce(total)
    return total.to(tensor)


class _SumGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx, *tensors):
        return tensors

    @staticmethod
    def backward(ctx, *grads):
        return tuple(summed(grad) for grad in grads)


class _JoinRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx, part, row_counts):
        ctx.rows = share(row_counts)
        whole = part.new_zeros(*part.shape[:2], sum(row_counts), *part.shape[3:])
        whole[:, :, ctx.rows] = part
        return summed(whole)

    @staticmethod
    def backward(ctx, grad):
        return grad[:, :, ctx.rows], None
