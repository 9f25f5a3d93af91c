"""Runs attention forward and backward over a pattern, and reports its error, time and memory."""

import argparse
import re
import sys
import warnings
from pathlib import Path
from typing import Any

import torch

from . import patterns
from .diagnostics import demo
from .engines.choice import ENGINES
from .pattern import Pattern

USUAL_HEADS = 8
LOAD_OPTIONS = ("source", "target", "symmetric", "first_index", "num_queries", "num_keys", "drop_zeros")
MOST_UNUSED_NODES = 100_000
"""More than these, if they are most of a file's nodes, are not worth the memory that their inputs would take."""


def main(argv: list[str] | None = None) -> int:
    """Returns 0, or 1 for a wrong result. Exits with 2 for a file or an option that cannot be used."""
    parser = _make_parser()
    args = parser.parse_args(argv)
    for name in ("heads", "dim"):
        if (value := getattr(args, name)) is not None and value < 1:
            parser.error(f"--{name} must be at least 1, got {value}")
    if args.file is None and (options := _load_options(args)):
        parser.error(f"--{next(iter(options)).replace('_', '-')} applies to a PATTERN_FILE, and none was given")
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
        help="an edge list, Matrix Market, or an npz or npy file (default: a long document)",
    )
    add("--plot", action="store_true", help="also draw the pattern into pattern.png")
    add("--plot-file", type=Path, metavar="IMAGE", help="draw it into this file instead")
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--engine", choices=["auto", *ENGINES], default="auto")
    add("--heads", type=int, help=f"default: {USUAL_HEADS}, or the next multiple of the pattern's heads")
    add("--dim", type=int, default=64, help="the head dimension (default: 64)")
    add("--dtype", choices=["bfloat16", "float16", "float32", "float64"], help="default: bfloat16; float32 on the CPU")
    add = parser.add_argument_group("reading the file, as Pattern.load does").add_argument
    add("--source", type=_column, metavar="COLUMN", help="each edge's key: a name, or a position from 0")
    add("--target", type=_column, metavar="COLUMN", help="each edge's query")
    add("--symmetric", action=argparse.BooleanOptionalAction, help="add the reverse edges (default: as the file says)")
    add("--first-index", type=int, metavar="N", help="the number of the first node (default: 0)")
    add("--num-queries", type=int, metavar="N", help="the number of rows, where the file leaves it open")
    add("--num-keys", type=int, metavar="N", help="the number of keys, likewise")
    add("--drop-zeros", action="store_true", default=None, help="leave out a matrix's stored zeros")
    return parser


def _column(text: str) -> str | int:
    return int(text) if re.fullmatch(r"-?[0-9]+", text) else text


def _load_options(args: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(args, name) for name in LOAD_OPTIONS if getattr(args, name) is not None}


def _with_flags(message: object) -> str:
    """Respells the options that a message of `Pattern.load` suggests."""
    text = str(message).replace("symmetric=True", "--symmetric").replace("symmetric=False", "--no-symmetric")
    option = rf"(?<= )({'|'.join(LOAD_OPTIONS)})=(?:([^\s,]+)(?:,(?= \w+=))?)?"
    return re.sub(option, lambda found: f"--{found[1].replace('_', '-')} {found[2] or ''}".rstrip(), text)


def _load(args: argparse.Namespace) -> Pattern:
    with warnings.catch_warnings(record=True) as doubts:
        warnings.simplefilter("always", UserWarning)
        try:
            pattern = Pattern.load(args.file, **_load_options(args))
        except ValueError as error:
            raise ValueError(_with_flags(error)) from None
    for doubt in doubts:
        print(f"warning: {_with_flags(doubt.message)}", file=sys.stderr, flush=True)
    if pattern.shape[:2] != (1, 1) or pattern.nnz == 0 or args.num_queries is not None:
        return pattern
    return _without_unused_nodes(pattern)


def _without_unused_nodes(pattern: Pattern) -> Pattern:
    """Notes sparse ids, and renumbers them where they would make the run costly."""
    _, _, rows, keys = pattern.shape
    if pattern.is_compact or max(rows, keys) <= 2 * int(pattern.offset.diff().count_nonzero()):
        return pattern
    edges = pattern.to_edge_index()
    if rows == keys:
        used, edges = edges.unique(return_inverse=True)
        m = n = len(used)
    else:
        (sources, columns), (targets, owners) = (ends.unique(return_inverse=True) for ends in edges)
        m, n, edges = len(targets), len(sources), torch.stack([columns, owners])
    what, size, count = ("rows", rows, m) if rows - m >= keys - n else ("keys", keys, n)
    if size <= 2 * count:
        return pattern
    print(f"note:   most {what} are empty, because the ids are sparse: only {count:,} of {size:,} are in use.")
    if size - count <= MOST_UNUSED_NODES:
        return pattern
    print(f"        They are renumbered for this run; --num-queries {rows} --num-keys {keys} keeps them as they are.")
    return Pattern.from_edge_index(edges, m, n)


def _run(args: argparse.Namespace) -> bool:
    on_gpu = args.device == "cuda"
    if args.file is None:
        tokens, reach = (32_768, 256) if on_gpu else (4096, 64)
        pattern = patterns.longformer(tokens, reach, global_tokens=8, device=args.device)
        print(f"A document of {tokens:,} tokens, which see {reach} on each side and 8 global ones")
    else:
        pattern = _load(args).to(args.device)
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
