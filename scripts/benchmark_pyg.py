"""Runs the layer cases of `benchmark.py` on the chosen graphs, with any other of its options."""

import argparse
import sys

import benchmark
from bench.cases.graphs import GRAPHS, USUAL_GRAPHS, layer_name


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=GRAPHS, default=USUAL_GRAPHS)
    parser.add_argument("--edge-dims", nargs="+", type=int, default=[0, 16], help="0 means no edge features")
    args, others = parser.parse_known_args(argv)
    cases = [layer_name(graph, edge_dim) for graph in args.workloads for edge_dim in args.edge_dims]
    return benchmark.main([*others, "--cases", *cases, "--edge-dims", *map(str, args.edge_dims)])


if __name__ == "__main__":
    sys.exit(main())
