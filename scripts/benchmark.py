"""Times the engines beside their peers, on fixed workloads or on your own pattern files.

Every result is first checked against float64 on sampled rows. Progress goes to stderr and Markdown tables to stdout.
The exit status is 1 if an engine failed or was wrong.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from bench import chart, report, runner
from bench.peers import DEFAULT_PEERS, PEERS
from bench.trial import ENGINES
from bench.workloads import STANDARD, WORKLOADS, Layout

from csr_attention import Pattern


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    for option, names in (("--workloads", WORKLOADS), ("--engines", ENGINES), ("--peers", PEERS)):
        add(option, nargs="+", choices=[*names, "none"], metavar="NAME", help=f"any of {', '.join(names)}; or none")
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--size", type=float, default=1.0, help="multiplies the rows of the workloads")
    add("--seconds", type=float, help="time spent on each median (default: 0.1 on CUDA, 1 on the CPU)")
    add("--precompile", type=int, default=0, metavar="WORKERS", help="compile in this many processes before timing")
    add("--json", type=Path, help="where to keep the results, which are written after every row")
    add("--chart", type=Path, help="where to draw the speed-ups, as .png or .svg")
    add("--report", type=Path, metavar="JSON", help="make the tables and chart from earlier results; run nothing")

    add = parser.add_argument_group("your own patterns").add_argument
    add("--files", nargs="+", default=[], metavar="FILE", help="anything that Pattern.load reads")
    add("--heads", type=int, default=8)
    add("--kv-heads", type=int)
    add("--dim", type=int, default=64)
    add("--dtype", choices=["bfloat16", "float16", "float32", "float64"], help="default: bfloat16; float32 on the CPU")
    add("--head-major", action="store_true", help="store q, k and v as [heads, n, dim], not as [n, heads, dim]")
    return parser


def make_settings(args: argparse.Namespace, scratch: Path) -> runner.Settings:
    """Raises `ValueError` or `OSError` for options that no contestant could serve."""
    on_gpu = args.device == "cuda"
    if on_gpu and not torch.cuda.is_available():
        raise ValueError("--device cuda needs a GPU and a CUDA build of torch; use --device cpu")
    for option in ("size", "heads", "kv_heads", "dim"):
        if (value := getattr(args, option)) is not None and not 0 < value < float("inf"):
            raise ValueError(f"--{option.replace('_', '-')} must be positive, got {value}")
    if args.heads % (args.kv_heads or 1):
        raise ValueError(f"--kv-heads must divide --heads, got {args.kv_heads} and {args.heads}")
    for file in args.files:
        pattern = Pattern.load(file)
        if pattern.nnz == 0:
            raise ValueError(f"{file} has no entries, so there is nothing to time")
        if args.heads % pattern.shape[1]:
            raise ValueError(f"{file} has {pattern.shape[1]} heads; pass a multiple of that as --heads")

    def chosen(names: list[str]) -> list[str]:
        return [name for name in dict.fromkeys(names) if name != "none"]

    problems = chosen(args.workloads or ([] if args.files else [workload.name for workload in STANDARD])) + args.files
    contestants = chosen(
        (args.engines or [*ENGINES[: None if on_gpu else 1]]) + (args.peers or DEFAULT_PEERS[args.device])
    )
    if not problems or not contestants:
        raise ValueError("nothing to run: choose at least one workload or file, and one engine or peer")
    dtype = getattr(torch, args.dtype or ("bfloat16" if on_gpu else "float32"))
    return runner.Settings(
        problems=problems,
        contestants=contestants,
        device=args.device,
        size=args.size,
        seconds=(0.1 if on_gpu else 1.0) if args.seconds is None else args.seconds,
        file_layout=Layout(1, args.heads, args.dim, args.kv_heads, dtype, node_major=not args.head_major),
        compile_workers=max(args.precompile, 0),
        path=args.json or scratch / "results.json",
    )


def main(argv: list[str] | None = None) -> int:
    parser = make_parser()
    args = parser.parse_args(argv)
    try:
        with tempfile.TemporaryDirectory() as scratch:
            results = report.load(args.report) if args.report else runner.run(make_settings(args, Path(scratch)))
        print(report.markdown(results), flush=True)
        if args.chart:
            chart.draw(results, args.chart)
    except (ValueError, OSError, ImportError) as error:
        parser.exit(2, f"error: {error}\n")
    statuses = {row["status"] for row in results["rows"] if row["contestant"] in ENGINES}
    return 1 if statuses & {"wrong", "failed"} else 0


if __name__ == "__main__":
    sys.exit(main())
