"""Dense attention in plain PyTorch, and the rules for agreeing with it. It shares no arithmetic with the package."""

import math

import torch

from csr_attention import EdgeProjection, Pattern
from csr_attention.call import dropout

DIFFERENTIABLE = ("query", "key", "value", "bias", "edge_key", "edge_value", "sink_logits")


class Closure:
    """A function whose last arguments are the tensors that it captures, so that a test can replace them."""

    def __init__(self, function, *tensors):
        self.function, self.tensors = function, tensors

    def __call__(self, *args):
        return self.function(*args, *self.tensors)


class Padded:
    """A tensor that reads 0 out of range."""

    def __init__(self, tensor):
        self.tensor = tensor

    def __getitem__(self, index):
        index, shape = index if isinstance(index, tuple) else (index,), self.tensor.shape
        index = [torch.as_tensor(at, device=self.tensor.device) for at in index]
        padded = torch.nn.functional.pad(self.tensor, (0, 1) * len(shape))
        return padded[tuple(torch.where((-n <= at) & (at < n), at % max(n, 1), n) for at, n in zip(index, shape))]


def on_tensors(function, *args):
    """A function of scalars on arguments that broadcast. Those that are integers become floats in at least float32."""
    if isinstance(function, Closure):
        function = Closure(function.function, *(Padded(t) if t.dim() else t for t in function.tensors))
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.promote_types(args[0].dtype, torch.float32))
    try:
        return function(*torch.broadcast_tensors(*(torch.as_tensor(x, device=args[0].device) for x in args)))
    finally:
        torch.set_default_dtype(before)


def attention(
    query, key, value, offset, columns=None, key_padding_mask=None, attn_mask=None, *,
    score_mod=None, product_mod=None, sink_logits=None,
    bias=None, edge_key=None, edge_value=None, scale=None, is_causal=False, query_start=None, dropout_p=0.0,
):  # fmt: skip
    """`(out, lse, weights)` for the arguments of `sparse_attention`, computed in their dtype, one head at a time."""
    pattern = offset if isinstance(offset, Pattern) else None
    if pattern is not None:
        offset, columns = pattern.offset, pattern.columns
    offset, columns, bias = (t if t is None or t.dim() == 3 else t[None, None] for t in (offset, columns, bias))
    batch, heads = max(len(query), len(key), len(value)), query.shape[1]
    (rows, dim), keys, slots = query.shape[2:], key.shape[2], columns.shape[2]
    keep = _keep(key_padding_mask, attn_mask, is_causal, query_start, (batch, heads, rows, keys), query.device)
    kept = None
    if dropout_p:
        kept = kept_by_dropout(
            dropout_p, (batch, heads, slots), Pattern(offset, columns, keys) if pattern is None else pattern
        )

    edge_key, edge_value = (_spelled_out(term, heads) for term in (edge_key, edge_value))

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
            column = column.long()
            if score_mod is not None or product_mod is not None:  # the whole score becomes a bias
                scores = _scores(*dense, b, h, row, column, *per_entry[:2], factor, score_mod, product_mod)
                per_entry[:2], factor = (scores, None), 0
            sink = None if sink_logits is None else sink_logits.expand(heads)[h]
            out, lse, weights = _one_head(*dense, row, column, *per_entry, factor, dropout_p, sink)
            results.append((out, lse, torch.nn.functional.pad(weights, (0, slots - len(row)))))
    return tuple(torch.stack(parts).unflatten(0, (batch, heads)) for parts in zip(*results))


def kept_by_dropout(probability, shape, pattern):
    """`[B, H, E]`: the entries that the next call would keep. Any mask is as right as another, so this one asks."""
    return (
        dropout.drop(torch.ones(shape, device=pattern.device), dropout.draw(probability, pattern.device), pattern) != 0
    )


def _spelled_out(term, heads):
    if not isinstance(term, EdgeProjection):
        return term
    projected = torch.nn.functional.linear(term.features, term.weight, term.bias)
    return (projected if projected.dim() == 3 else projected[None]).unflatten(2, (heads, -1)).transpose(1, 2)


def _scores(q, k, v, keep, b, h, row, column, bias, edge_key, scale, score_mod, product_mod):
    """Each entry's. Only visible ones are given to `score_mod`, and only those that it keeps are differentiated."""
    if product_mod is None:
        products = (q @ k.T)[row, column] + (0 if edge_key is None else (q[row] * edge_key).sum(1))
    else:
        edge = q.new_zeros(()) if edge_key is None else edge_key
        products = on_tensors(product_mod, q[row], k[column], edge, h, torch.arange(q.shape[1])).sum(1)
    scores = products * scale + (0 if bias is None else bias)
    if score_mod is None:
        return scores
    (own,) = (keep.expand(len(q), len(k))[row, column] & (scores != -math.inf)).nonzero(as_tuple=True)
    own = own[on_tensors(score_mod, scores[own], b, h, row[own], column[own]) != -math.inf]
    modified = on_tensors(score_mod, scores[own], b, h, row[own], column[own]).to(scores.dtype)
    return torch.full_like(scores, -math.inf).index_put((own,), modified)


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


def _one_head(q, k, v, keep, row, column, bias, edge_key, edge_value, kept, scale, dropout_p, sink):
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
    if sink is not None:  # one more key, whose value is zero
        scores = torch.cat([scores, sink.to(scores.dtype).expand(len(q), 1)], 1)
        visible = torch.cat([visible, (sink != -math.inf).expand(len(q), 1)], 1)
    alive = visible.any(1, keepdim=True)
    scores = torch.where(alive, torch.where(visible, scores, -math.inf), 0)
    weights = torch.where(alive, scores.softmax(1), 0).to(v.dtype)[:, : len(source)]
    used = weights if kept is None else weights * spread(kept) / (1 - dropout_p if dropout_p < 1 else 1)
    out = used @ v[source]
    if edge_value is not None:
        out = out.index_add(0, row, used[row, copy, None] * edge_value)
    shift = scores.detach().amax(1) if scores.shape[1] else 0  # `logsumexp` alone has a poor gradient at huge scores
    lse = (scores - torch.as_tensor(shift, device=q.device)[..., None]).logsumexp(1) + shift
    return out, torch.where(alive[:, 0], lse, -math.inf), weights[row, copy]


def _copies(row, column, keys):
    """Gives each key a copy for each time that one row lists it. Returns each copy's key, and each entry's copy."""
    cells, order = (row * keys + column).sort(stable=True)
    occurrence = torch.empty_like(cells)
    occurrence[order] = torch.arange(len(cells), device=row.device) - torch.searchsorted(cells, cells)
    copies, copy = (occurrence * keys + column).unique(return_inverse=True)
    return copies % max(keys, 1), copy


def leaves_of(arguments):
    """Every differentiable tensor, by name. Edge terms that are one object count once."""
    leaves = {}
    for name in (*DIFFERENTIABLE, "score_mod", "product_mod"):
        value = arguments.get(name)
        if name == "edge_value" and value is arguments.get("edge_key"):
            continue
        if isinstance(value, (Closure, EdgeProjection)):
            leaves.update({f"{name}.{n}": t for n, t in enumerate(value.tensors) if t.is_floating_point()})
        elif isinstance(value, torch.Tensor):
            leaves[name] = value
    return leaves


def with_leaves(arguments, leaves):
    changed = {**arguments, **{name: leaf for name, leaf in leaves.items() if "." not in name}}
    for name, value in arguments.items():
        if isinstance(value, (Closure, EdgeProjection)):
            tensors = [leaves.get(f"{name}.{n}", tensor) for n, tensor in enumerate(value.tensors)]
            changed[name] = (
                Closure(value.function, *tensors) if isinstance(value, Closure) else EdgeProjection(*tensors)
            )
    if arguments.get("edge_key") is not None and arguments["edge_key"] is arguments.get("edge_value"):
        changed["edge_value"] = changed["edge_key"]
    return changed


def differentiate(function, arguments, grad_out, grad_lse=None, *, dtype=None, seed=0):
    """`out`, `lse` and the gradient of every differentiable argument, by name. `seed` fixes the dropout."""
    leaves = {name: t.detach().to(dtype or t.dtype).requires_grad_() for name, t in leaves_of(arguments).items()}
    torch.manual_seed(seed)
    out, lse, *_ = function(**with_leaves(arguments, leaves))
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
