"""Times the library beside its peers, as a training loop meets it: on fixed cases, or on your own pattern files.

Every result is first checked against float64 on sampled rows. Progress goes to stderr and Markdown tables to stdout.
The exit status is 1 if our side failed or was wrong. To time another version of the package, put it on PYTHONPATH.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import torch

sys.path.append(str(Path(__file__).resolve().parents[1]))

from bench import chart, measure, report, results, runner
from bench.case import Entry, Layout, Setup
from bench.cases import BY_DEFAULT, GROUPS, catalogue
from bench.ours import ENGINES, OURS
from bench.peers import PEERS

import csr_attention


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    cases = f"groups ({', '.join(GROUPS)}) or cases ({', '.join(catalogue(Setup('cpu')))}); or none"
    add("--cases", "--workloads", nargs="+", metavar="NAME", help=cases)
    for option, names in (("--engines", OURS), ("--peers", PEERS)):
        add(option, nargs="+", choices=[*names, "none"], metavar="NAME", help=f"any of {', '.join(names)}; or none")
    add("--quick", action="store_const", dest="peers", const=["none"], help="time only our side")
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--size", type=float, default=1.0, help="multiplies the rows of the cases")
    add("--tokens", type=int, help="of the block cases: a multiple of 128 from 384 (default: 4096; 1024 on the CPU)")
    add("--edge-dims", nargs="+", type=int, default=[0, 16], help="of the layer cases; 0 means no edge features")
    add("--data", type=Path, metavar="FOLDER", help="where tolokers.npz is")
    add("--seconds", type=float, default=measure.SECONDS, help="time spent on each figure (default: %(default)s)")
    add("--timeout", type=float, default=0, metavar="SECONDS", help="give up on a contestant after this long")
    add("--precompile", type=int, default=0, metavar="WORKERS", help="compile in this many processes before timing")

    add = parser.add_argument_group("results").add_argument
    add("--json", type=Path, help="where to keep the results, which are written after every row")
    add("--chart", type=Path, help="where to draw the speed-ups, as .png or .svg")
    add("--report", type=Path, nargs="+", metavar="JSON", help="merge and report earlier results; run nothing")
    add("--baseline", type=Path, nargs="+", metavar="JSON", help="also compare our steps with those in these results")

    add = parser.add_argument_group("your own patterns").add_argument
    add("--files", nargs="+", default=[], metavar="FILE", help="anything that Pattern.load reads")
    add("--heads", type=int, default=8)
    add("--kv-heads", type=int)
    add("--dim", type=int, default=64)
    add("--dtype", choices=["bfloat16", "float16", "float32", "float64"], help="default: bfloat16; float32 on the CPU")
    add("--head-major", action="store_true", help="store q, k and v as [heads, n, dim], not as [n, heads, dim]")
    return parser


def make_setup(args: argparse.Namespace) -> Setup:
    """Raises `ValueError` or `OSError` for options that no contestant could serve."""
    if args.device == "cuda" and not torch.cuda.is_available():
        raise ValueError("--device cuda needs a GPU and a CUDA build of torch; use --device cpu")
    for option in ("size", "heads", "kv_heads", "dim"):
        if (value := getattr(args, option)) is not None and not 0 < value < float("inf"):
            raise ValueError(f"--{option.replace('_', '-')} must be positive, got {value}")
    for option, value in (("seconds", args.seconds), ("timeout", args.timeout), ("edge-dims", min(args.edge_dims))):
        if not 0 <= value < float("inf"):
            raise ValueError(f"--{option} must be at least 0, got {value}")
    if args.tokens is not None and (args.tokens < 384 or args.tokens % 128):
        raise ValueError(f"--tokens must be a multiple of 128, and at least 384, got {args.tokens}")
    if args.heads % (args.kv_heads or 1):
        raise ValueError(f"--kv-heads must divide --heads, got {args.kv_heads} and {args.heads}")
    for file in args.files:
        pattern = csr_attention.Pattern.load(file)
        if pattern.nnz == 0:
            raise ValueError(f"{file} has no entries, so there is nothing to time")
        if args.heads % pattern.shape[1]:
            raise ValueError(f"{file} has {pattern.shape[1]} heads; pass a multiple of that as --heads")
    dtype = getattr(torch, args.dtype or ("bfloat16" if args.device == "cuda" else "float32"))
    layout = Layout(1, args.heads, args.dim, args.kv_heads, dtype, node_major=not args.head_major)
    return Setup(args.device, args.size, tuple(args.files), layout, args.data, args.tokens, tuple(args.edge_dims))


def choose(args: argparse.Namespace, setup: Setup) -> dict[str, list[str]]:
    """The contestants of each chosen case."""

    def contestants(entry: Entry) -> list[str]:
        ours = args.engines or ["auto", *(name for name in entry.others if name in OURS)]
        peers = args.peers or [n for n, p in PEERS.items() if args.device in p.devices and args.device in p.by_default]
        return [name for name in dict.fromkeys(ours + peers) if name in ENGINES or name in entry.others]

    entries = catalogue(setup)
    chosen: dict[str, list[str]] = {}
    for word in (args.cases or ([] if args.files else BY_DEFAULT[args.device])) + args.files:
        names = [word] if word in entries else [name for name, entry in entries.items() if entry.group == word]
        if not names and word != "none":
            raise ValueError(f"there is no case or group called {word}; --help lists them")
        chosen |= {name: found for name in names if (found := contestants(entries[name]))}
    if not chosen:
        raise ValueError("nothing to run: choose at least one case or file, and an engine or a peer that it has")
    return chosen


def run(args: argparse.Namespace) -> results.Results:
    setup = make_setup(args)
    with tempfile.TemporaryDirectory() as scratch:
        plan = runner.Plan(setup, choose(args, setup), args.seconds, args.timeout, args.json or Path(scratch, "json"))
        print(f"timing {Path(csr_attention.__file__).parent}", file=sys.stderr, flush=True)
        if args.precompile > 0:
            runner.precompile(plan, args.precompile)
        return runner.run(plan)


def main(argv: list[str] | None = None) -> int:
    parser = make_parser()
    args = parser.parse_args(argv)
    try:
        baseline = args.baseline and results.merge([results.load(path) for path in args.baseline])
        found = results.merge([results.load(path) for path in args.report]) if args.report else run(args)
        print(report.markdown(found), flush=True)
        if baseline:
            results.check_comparable([found, baseline])
            print(f"\n{report.comparison(found, baseline)}", flush=True)
        if args.chart:
            chart.draw(found, args.chart)
    except (ValueError, OSError, ImportError) as error:
        parser.exit(2, f"error: {error}\n")
    return int(any(row["contestant"] in OURS and row["status"] in ("wrong", "failed") for row in found["rows"]))


if __name__ == "__main__":
    sys.exit(main())
