"""Checks the first and second derivatives of `sparse_attention`, and exits with 1 if any is wrong.

In float64 they are held against finite differences. Each engine, in the lower precision that it runs in, is then held
against those float64 derivatives. Errors are relative, and the worst over query, key, value and bias.
"""

import argparse
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from csr_attention import Pattern, explain, sparse_attention
from csr_attention.diagnostics.reference import TOLERANCE
from csr_attention.engines.choice import ENGINES

MASKS = ("key-padding", "attn", "causal", "bias")
USUAL_DTYPE = {**dict.fromkeys(["auto", *ENGINES], "float32"), "tile": "bfloat16"}

STEP, DIRECTIONS, DIFFERENCE_TOLERANCE = 1e-5, 3, 1e-6

Scalar = Callable[[Sequence[Tensor]], Tensor]


class Case:
    """Random inputs, and two numbers made from them whose gradients are the first and second derivatives."""

    def __init__(self, args: argparse.Namespace, masks: Sequence[str]) -> None:
        torch.manual_seed(args.seed)
        batch, heads, rows, keys = args.batch, args.heads, args.rows, args.keys or args.rows
        kv_heads = args.kv_heads or heads

        def chance(probability: float, *shape: int) -> Tensor:
            return torch.rand(shape, device=args.device) < probability

        def draw(*shape: int) -> Tensor:
            return torch.randn(shape, device=args.device).bfloat16().double()  # so that no dtype has to round them

        listed = chance(args.density, batch, kv_heads, rows, keys)
        listed[:, :, 1::16] = False
        self.pattern = Pattern.from_dense(listed)
        self.inputs = [draw(batch, heads, rows, args.dim), *(draw(batch, kv_heads, keys, args.dim) for _ in range(2))]
        self.options: dict[str, Any] = {"return_lse": True}
        if "key-padding" in masks:
            self.options["key_padding_mask"] = chance(0.8, batch, keys)
        if "attn" in masks:
            self.options["attn_mask"] = chance(0.8, rows, keys)
        if "causal" in masks:
            self.options.update(is_causal=True, query_start=max(keys - rows, 0))
        if "bias" in masks:
            self.inputs.append(draw(batch, heads, self.pattern.columns.shape[2]))
        self.out_weights, self.lse_weights = draw(batch, heads, rows, args.dim), draw(batch, heads, rows)
        self.gradient_weights = [draw(*tensor.shape) for tensor in self.inputs]

    def call(self, function: Callable[..., Any], inputs: Sequence[Tensor], engine: str) -> Any:
        bias = inputs[3] if len(inputs) > 3 else None
        return function(*inputs[:3], self.pattern, bias=bias, engine=engine, **self.options)

    def loss(self, inputs: Sequence[Tensor], *, engine: str) -> Tensor:
        out, lse = self.call(sparse_attention, inputs, engine)
        return (out * self.out_weights).sum() + (lse.masked_fill(lse == -torch.inf, 0) * self.lse_weights).sum()

    def gradient_loss(self, inputs: Sequence[Tensor], *, engine: str) -> Tensor:
        gradients = torch.autograd.grad(self.loss(inputs, engine=engine), inputs, create_graph=True)
        return torch.stack([(g * weights).sum() for g, weights in zip(gradients, self.gradient_weights)]).sum()

    def scalars(self, engine: str) -> tuple[Scalar, Scalar]:
        return partial(self.loss, engine=engine), partial(self.gradient_loss, engine=engine)


class Line(NamedTuple):
    engine: str
    dtype: str
    against: str
    errors: Sequence[float]  # of the first and second derivatives
    tolerance: float

    @property
    def passed(self) -> bool:
        return all(error <= self.tolerance for error in self.errors)


def leaves(tensors: Sequence[Tensor], dtype: torch.dtype = torch.float64) -> list[Tensor]:
    return [tensor.detach().to(dtype).requires_grad_() for tensor in tensors]


def gradients(scalar: Scalar, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    return torch.autograd.grad(scalar(inputs), inputs, materialize_grads=True)


def difference_error(scalar: Scalar, inputs: Sequence[Tensor], claimed: Sequence[Tensor]) -> float:
    """How far `claimed` gradients are from central differences along random directions, which suit any size."""
    errors = []
    for i, gradient in enumerate(claimed):
        for _ in range(DIRECTIONS):
            direction = torch.randn_like(gradient)
            moved = ([*inputs[:i], inputs[i] + step * direction, *inputs[i + 1 :]] for step in (STEP, -STEP))
            ahead, behind = (scalar(leaves(point)).detach() for point in moved)
            slope = (ahead - behind) / (2 * STEP)
            errors.append((slope - (gradient * direction).sum()).abs() / gradient.norm().clamp(min=1))
    return torch.stack(errors).max().item()


def relative_error(results: Sequence[Tensor], exact: Sequence[Tensor]) -> float:
    errors = [(a - b).abs().max() / b.abs().max().clamp(min=1) for a, b in zip(results, exact) if b.numel()]
    return torch.stack(errors).max().item()


def check(case: Case, engines: Sequence[str], dtype_name: str | None) -> Iterator[Line]:
    scalars = case.scalars("staged")
    exact = [gradients(scalar, leaves(case.inputs)) for scalar in scalars]
    errors = [difference_error(scalar, case.inputs, claimed) for scalar, claimed in zip(scalars, exact)]
    yield Line("staged", "float64", "differences", errors, DIFFERENCE_TOLERANCE)
    for engine in engines:
        name = dtype_name or USUAL_DTYPE[engine]
        inputs = leaves(case.inputs, getattr(torch, name))
        errors = [relative_error(gradients(scalar, inputs), e) for scalar, e in zip(case.scalars(engine), exact)]
        yield Line(engine, name, "float64", errors, TOLERANCE[inputs[0].dtype])


def able_engines(case: Case, dtype_name: str | None) -> Iterator[str]:
    for engine in ENGINES:
        try:
            case.call(explain, leaves(case.inputs, getattr(torch, dtype_name or USUAL_DTYPE[engine])), engine)
        except ValueError:
            continue
        yield engine


def parse(parser: argparse.ArgumentParser, argv: list[str] | None) -> argparse.Namespace:
    add = parser.add_argument
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--engines", nargs="+", choices=list(USUAL_DTYPE), help="default: all that can serve the call")
    add("--dtype", choices=["float32", "float16", "bfloat16"], help="default: bfloat16 for tile, otherwise float32")
    add("--masks", nargs="+", choices=["none", *MASKS], help="applied together (default: first none, then all)")
    sizes = {"batch": 2, "heads": 4, "kv_heads": None, "rows": 150, "keys": None, "dim": 32}
    for name, default in sizes.items():
        add(f"--{name.replace('_', '-')}", type=int, default=default)
    add("--density", type=float, default=0.3, help="the share of keys that a row lists; some rows list none")
    add("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    for name in (*sizes, "density"):
        if (value := getattr(args, name)) is not None and not value > 0:
            parser.error(f"--{name.replace('_', '-')} must be positive, got {value}")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU and a CUDA build of torch; use --device cpu")
    return args


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    args = parse(parser, argv)
    row = "{:<30}{:<8}{:<10}{:<13}{:<10}{:<10}{:<10}{}".format
    print(row("masks", "engine", "dtype", "against", "first", "second", "limit", "result"))
    passed = True
    try:
        for masks in [args.masks] if args.masks else [["none"], MASKS]:
            case = Case(args, masks)
            for line in check(case, args.engines or list(able_engines(case, args.dtype)), args.dtype):
                figures = (f"{figure:.1e}" for figure in (*line.errors, line.tolerance))
                print(row(",".join(masks), *line[:3], *figures, "ok" if line.passed else "FAILED"), flush=True)
                passed &= line.passed
    except (ValueError, ImportError) as error:
        parser.exit(2, f"error: {error}\n")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
