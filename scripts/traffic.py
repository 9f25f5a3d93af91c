"""Prints the bytes that sharded attention moves in a forward pass, beside an all-gather of keys and values.

Each pattern is built at full size and cut into real shards. It needs neither a GPU nor a process group.
"""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from bench.cases.workloads import WORKLOADS

from csr_attention import Pattern
from csr_attention.distributed import split_pattern, traffic

HEADER = """\
| Pattern | Ranks | Mean sent, MB | Most sent, MB | All-gather, mean MB | Share of all-gather | Most entries / mean |
|---|--:|--:|--:|--:|--:|--:|"""


def load(source: str, bytes_per_key: int) -> tuple[Pattern, int]:
    """The pattern, and the size of one key and its value. A workload knows its own."""
    if source not in WORKLOADS:
        return Pattern.load(source), bytes_per_key
    workload = WORKLOADS[source]
    layout = workload.layout
    elements = layout.batch * (layout.kv_heads or layout.heads) * 2 * layout.dim
    return Pattern(*workload.csr(workload.n, "cpu")), elements * layout.dtype.itemsize


def table_row(name: str, pattern: Pattern, ranks: int, bytes_per_key: int) -> str:
    shards = split_pattern(pattern, ranks)
    rows, keys = pattern.shape[2:]
    even_keys = [(keys + rank) // ranks for rank in range(ranks)]
    report = traffic(shards, bytes_per_key, num_local_keys=None if rows == keys else even_keys)
    sizes = (sum(report.sent) / ranks, max(report.sent), sum(report.all_gather) / ranks)
    imbalance = max(shard.nnz for shard in shards) * ranks / max(pattern.nnz, 1)
    cells = [name, str(ranks), *(f"{size / 1e6:.2f}" for size in sizes), f"{report.fraction:.2%}", f"{imbalance:.3f}"]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "patterns", nargs="*", default=["window", "mesh-knn", "graph-hubs"], help="benchmark workloads or pattern files"
    )
    add("--ranks", type=int, nargs="+", default=[8, 64])
    add("--bytes-per-key", type=int, default=2048, help="for files: batch x key heads x (D + Dv) x bytes per element")
    args = parser.parse_args()
    if min(args.ranks) < 1 or args.bytes_per_key < 1:
        parser.error("--ranks and --bytes-per-key must be at least 1")
    for source in args.patterns:
        if source not in WORKLOADS and not Path(source).is_file():
            parser.error(f"{source} is neither a file nor one of the workloads: {', '.join(WORKLOADS)}")

    print(HEADER)
    for source in args.patterns:
        try:
            pattern, bytes_per_key = load(source, args.bytes_per_key)
        except (OSError, ValueError) as error:
            parser.error(str(error))
        for ranks in args.ranks:
            print(table_row(Path(source).name, pattern, ranks, bytes_per_key), flush=True)


if __name__ == "__main__":
    main()
