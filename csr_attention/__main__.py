"""Runs attention forward and backward over a pattern, and reports its error, time and memory."""

import argparse
import sys
from pathlib import Path
from typing import Any

import torch

from . import patterns
from .diagnostics import demo
from .engines.choice import ENGINES
from .pattern import Pattern

USUAL_HEADS = 8


def main(argv: list[str] | None = None) -> int:
    """Returns 0, or 1 for a wrong result. Exits with 2 for a file or an option that cannot be used."""
    parser = _make_parser()
    args = parser.parse_args(argv)
    for name in ("heads", "dim"):
        if (value := getattr(args, name)) is not None and value < 1:
            parser.error(f"--{name} must be at least 1, got {value}")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU and a CUDA build of torch; use --device cpu")
    try:
        return 0 if _run(args) else 1
    except (OSError, ValueError, ImportError) as error:
        parser.exit(2, f"error: {error}\n")
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "allocate memory" not in str(error):
            raise
        parser.exit(2, "error: out of memory; try a smaller --heads or --dim\n")


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m csr_attention", description=__doc__)
    add = parser.add_argument
    add(
        "file",
        nargs="?",
        type=Path,
        metavar="PATTERN_FILE",
        help="an npz of offset and columns, a SciPy npz, Matrix Market or an edge list (default: a long document)",
    )
    add("--plot", action="store_true", help="also draw the pattern into pattern.png")
    add("--plot-file", type=Path, metavar="IMAGE", help="draw it into this file instead")
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--engine", choices=["auto", *ENGINES], default="auto")
    add("--heads", type=int, help=f"default: {USUAL_HEADS}, or the next multiple of the pattern's heads")
    add("--dim", type=int, default=64, help="the head dimension (default: 64)")
    add("--dtype", choices=["bfloat16", "float16", "float32", "float64"], help="default: bfloat16; float32 on the CPU")
    return parser


def _run(args: argparse.Namespace) -> bool:
    on_gpu = args.device == "cuda"
    if args.file is None:
        tokens, reach = (32_768, 256) if on_gpu else (4096, 64)
        pattern = patterns.longformer(tokens, reach, global_tokens=8, device=args.device)
        print(f"A document of {tokens:,} tokens, which see {reach} on each side and 8 global ones")
    else:
        pattern = Pattern.load(args.file).to(args.device)
    print(pattern)
    if pattern.nnz == 0:
        raise ValueError(f"{args.file} has no entries, so there is nothing to attend to")
    print(f"\n{pattern.picture(size=16)}\n", flush=True)
    if args.plot or args.plot_file:
        _plot(pattern, args.plot_file or Path("pattern.png"))

    pattern_heads = pattern.shape[1]
    heads = args.heads or -(-USUAL_HEADS // pattern_heads) * pattern_heads
    if heads % pattern_heads:
        raise ValueError(f"--heads must be a multiple of the pattern's {pattern_heads} heads, got {heads}")
    dtype = getattr(torch, args.dtype or ("bfloat16" if on_gpu else "float32"))
    return demo.run(pattern, heads=heads, dim=args.dim, dtype=dtype, engine=args.engine)


def _plot(pattern: Pattern, path: Path) -> None:
    figure: Any = pattern.plot().figure
    figure.savefig(path, dpi=150, bbox_inches="tight")
    print(f"plot:   {path}")


if __name__ == "__main__":
    sys.exit(main())
