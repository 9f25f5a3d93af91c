"""Three queries and three keys, small enough to work out by hand."""

import torch

OFFSET, COLUMNS = (0, 2, 2, 5), (0, 1, 0, 1, 2)

EVEN = {"out": [1.5, 0, 3], "dq": [1 / 4, 0, 5 / 3], "dk": [0, 0, 0], "dv": [5 / 6, 5 / 6, 1 / 3]}
"""The results with the default query of zeros, which weighs each row's entries evenly."""

WEIGHTED = {
    "out": [1.731059, 0, 4.570933],
    "dq": [0.196612, 0, 1.272167],
    "dk": [-0.518105, -0.432569, 0.950674],
    "dv": [0.358972, 0.975787, 0.665241],
}
"""The results with a query of ones."""


def operands(target, q=(0, 0, 0), k=(1, 2, 3), v=(1, 2, 6), *, dtype=None):
    """Leaves with the values in channel 0. Zero channels spare the fused engines a kernel for head dimension 1."""
    tensors = []
    for values in (q, k, v):
        values = torch.tensor(values, dtype=dtype or target.dtype, device=target.device)
        values = torch.atleast_2d(values)[None, ..., None]
        tensors.append(torch.nn.functional.pad(values, (0, 0 if target.engine == "staged" else 31)).requires_grad_())
    return tensors


def indices(target, offset=OFFSET, columns=COLUMNS):
    return [torch.tensor(values, dtype=torch.int32, device=target.device) for values in (offset, columns)]


def results(out, inputs, grad=None):
    """Channel 0 of the output and of the gradients, for an output gradient of ones unless one is given."""
    gradients = torch.autograd.grad(out.sum() if grad is None else out, inputs, grad)
    return {name: t.detach()[0, ..., 0].squeeze(0) for name, t in zip(("out", "dq", "dk", "dv"), (out, *gradients))}


def solve(target, q=(0, 0, 0), k=(1, 2, 3), v=(1, 2, 6), offset=OFFSET, columns=COLUMNS, **options):
    inputs = operands(target, q, k, v)
    return results(target.attend(*inputs, *indices(target, offset, columns), scale=1.0, **options), inputs)


def expect(found, **expected):
    """Each named result equals its values, to a few roundings in its dtype."""
    for name, values in expected.items():
        tolerance = max(4 * torch.finfo(found[name].dtype).eps, 1e-5)
        torch.testing.assert_close(
            found[name].detach().double().cpu(),
            torch.tensor(values, dtype=torch.float64),
            rtol=tolerance,
            atol=tolerance,
            equal_nan=True,
            msg=lambda text, name=name: f"{name} is {found[name].tolist()}: {text}",
        )
