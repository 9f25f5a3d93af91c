"""Dense attention in plain PyTorch, and the rules for agreeing with it. It shares no arithmetic with the package."""

import math

import torch

from csr_attention import Pattern
from csr_attention.call import dropout

DIFFERENTIABLE = ("query", "key", "value", "bias", "edge_key", "edge_value")


def attention(
    query, key, value, offset, columns=None, key_padding_mask=None, attn_mask=None, *,
    bias=None, edge_key=None, edge_value=None, scale=None, is_causal=False, query_start=None, dropout_p=0.0,
):  # fmt: skip
    """`(out, lse, weights)` for the arguments of `sparse_attention`, computed in their dtype, one head at a time."""
    if isinstance(offset, Pattern):
        offset, columns = offset.offset, offset.columns
    offset, columns, bias = (t if t is None or t.dim() == 3 else t[None, None] for t in (offset, columns, bias))
    batch, heads = max(len(query), len(key), len(value)), query.shape[1]
    (rows, dim), keys, slots = query.shape[2:], key.shape[2], columns.shape[2]
    keep = _keep(key_padding_mask, attn_mask, is_causal, query_start, (batch, heads, rows, keys), query.device)
    kept = kept_by_dropout(dropout_p, (batch, heads, slots), query.device) if dropout_p else None

    results = []
    for b in range(batch):
        for h in range(heads):
            dense = [_pick(t, b, h, heads) for t in (query, key, value, keep)]
            ends = _pick(offset, b, h, heads).long()
            row = torch.arange(rows, device=query.device).repeat_interleave(ends.diff())
            column, *per_entry = (
                None if t is None else _pick(t, b, h, heads).expand(slots, *t.shape[3:])[: len(row)]
                for t in (columns, bias, edge_key, edge_value, kept)
            )
            factor = 1 / math.sqrt(dim) if scale is None else scale
            out, lse, weights = _one_head(*dense, row, column.long(), *per_entry, factor, dropout_p)
            results.append((out, lse, torch.nn.functional.pad(weights, (0, slots - len(row)))))
    return tuple(torch.stack(parts).unflatten(0, (batch, heads)) for parts in zip(*results))


def kept_by_dropout(probability, shape, device):
    """`[B, H, E]`: the entries that the next call would keep. Any mask is as right as another, so this one asks."""
    return dropout.drop(torch.ones(shape, device=device), dropout.draw(probability, torch.device(device))) != 0


def _pick(tensor, b, h, heads):
    return tensor[b % len(tensor), h * tensor.shape[1] // heads]


def _keep(key_padding_mask, attn_mask, is_causal, query_start, shape, device):
    keep = torch.ones(1, 1, *shape[2:], dtype=torch.bool, device=device)
    if key_padding_mask is not None:
        keep = keep & (key_padding_mask != 0)[:, None, None]
    if attn_mask is not None:
        keep = keep & (attn_mask != 0)
    if is_causal:
        start = torch.as_tensor(0 if query_start is None else query_start, device=device).reshape(-1, 1, 1, 1)
        row, column = torch.arange(shape[2], device=device)[:, None], torch.arange(shape[3], device=device)
        keep = keep & (column <= row + start)
    return keep


def _one_head(q, k, v, keep, row, column, bias, edge_key, edge_value, kept, scale, dropout_p):
    source, copy = _copies(row, column, len(k))

    def spread(per_entry):
        return per_entry.new_zeros(len(q), len(source)).index_put((row, copy), per_entry)

    scores = q @ k[source].T
    if edge_key is not None:
        scores = scores + spread((q[row] * edge_key).sum(1))
    scores = scores * scale
    visible = spread(keep[row, column])
    if bias is not None:
        scores = scores + spread(bias)
        visible = visible & spread(bias != -math.inf)
    alive = visible.any(1, keepdim=True)
    scores = torch.where(alive, torch.where(visible, scores, -math.inf), 0)
    weights = torch.where(alive, scores.softmax(1), 0).to(v.dtype)
    used = weights if kept is None else weights * spread(kept) / (1 - dropout_p if dropout_p < 1 else 1)
    out = used @ v[source]
    if edge_value is not None:
        out = out.index_add(0, row, used[row, copy, None] * edge_value)
    shift = scores.detach().amax(1) if len(source) else 0  # `logsumexp` alone has a poor gradient at huge scores
    lse = (scores - torch.as_tensor(shift, device=q.device)[..., None]).logsumexp(1) + shift
    return out, torch.where(alive[:, 0], lse, -math.inf), weights[row, copy]


def _copies(row, column, keys):
    """Gives each key a copy for each time that one row lists it. Returns each copy's key, and each entry's copy."""
    cells, order = (row * keys + column).sort(stable=True)
    occurrence = torch.empty_like(cells)
    occurrence[order] = torch.arange(len(cells), device=row.device) - torch.searchsorted(cells, cells)
    copies, copy = (occurrence * keys + column).unique(return_inverse=True)
    return copies % max(keys, 1), copy


def differentiate(function, arguments, grad_out, grad_lse=None, *, dtype=None, seed=0):
    """`out`, `lse` and the gradient of every differentiable argument, by name. `seed` fixes the dropout."""
    leaves = {name: arguments[name] for name in DIFFERENTIABLE if arguments.get(name) is not None}
    leaves = {name: t.detach().to(dtype or t.dtype).requires_grad_() for name, t in leaves.items()}
    torch.manual_seed(seed)
    out, lse, *_ = function(**{**arguments, **leaves})
    outputs = [(out, grad_out.to(out.dtype))] + ([] if grad_lse is None else [(lse, grad_lse.to(lse.dtype))])
    outputs, grads = zip(*outputs)
    gradients = torch.autograd.grad(outputs, list(leaves.values()), grads, materialize_grads=True)
    return {"out": out.detach(), "lse": lse.detach(), **{f"d{name}": g for name, g in zip(leaves, gradients)}}


def assert_agrees(function, arguments, grad_out, grad_lse=None, *, few_elements=False, amplification=1):
    """Compares `function` with float64, in the output, the log-sum-exp and every gradient.

    In 16 bits the error may be twice that of plain PyTorch in the same dtype. With `few_elements` that error can be
    small by luck, so two roundings are allowed on top. `amplification` is for inputs that magnify float32's rounding.
    """
    dtype = arguments["query"].dtype
    actual = differentiate(function, arguments, grad_out, grad_lse)
    exact = differentiate(attention, arguments, grad_out, grad_lse, dtype=torch.float64)
    plain = differentiate(attention, arguments, grad_out, grad_lse) if dtype.itemsize == 2 else None
    tolerance = (1e-11 if dtype == torch.float64 else 2e-5) * amplification

    assert actual["out"].dtype == dtype and actual["lse"].dtype == torch.promote_types(dtype, torch.float32)
    lse = actual.pop("lse").double()
    torch.testing.assert_close(lse, exact["lse"], rtol=tolerance, atol=tolerance, msg=lambda text: f"lse: {text}")
    for name, found in actual.items():
        assert found.shape == exact[name].shape, f"{name} is {found.shape}, not {exact[name].shape}"
        if found.numel() == 0:
            continue
        error, size = (found.double() - exact[name]).abs(), max(float(exact[name].abs().max()), 1)
        rounding = torch.finfo(dtype if plain else found.dtype).eps * size
        if plain is None:
            _assert_within(name, error, max(tolerance * size, rounding))
            continue
        baseline = (plain[name].double() - exact[name]).abs()
        _assert_within(name, error, 2 * float(baseline.max()) + rounding * (2 if few_elements else 0.5))
        if not few_elements:
            ours, theirs = (float(e.square().mean().sqrt()) for e in (error, baseline))
            assert ours <= 2 * theirs + 1e-6, f"{name}: RMS error {ours:.3g}, against {theirs:.3g} in plain PyTorch"


def _assert_within(name, error, limit):
    wrong = ~(error <= limit)
    assert not wrong.any(), (
        f"{name} {list(error.shape)}: error {float(error.max()):.3g}, limit {limit:.3g}; {int(wrong.sum())} wrong "
        f"({int(error.isnan().sum())} NaN), from {wrong.nonzero()[0].tolist()} to {wrong.nonzero()[-1].tolist()}"
    )
