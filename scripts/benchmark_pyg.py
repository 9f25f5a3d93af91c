"""Times a training step of our TransformerConv beside PyG's, with and without edge features, and its peak memory.

Both are first checked against PyG's layer in float64 on sampled nodes. Where a layer runs out of memory, the table
says so and the graph is halved until both fit. The exit status is 1 if our layer was wrong.
"""

import argparse
import gc
import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch_geometric
from torch import Tensor, nn

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from bench.report import number
from bench.workloads import SMALLEST, WORKLOADS, Workload

from csr_attention.diagnostics.measure import median_ms, peak_bytes
from csr_attention.diagnostics.reference import TOLERANCE
from csr_attention.integrations.pyg import TransformerConv
from csr_attention.integrations.pyg.graphs import pattern_of

Row = dict[str, Any]

SAMPLED_NODES = 64


class Graph:
    """One workload as a hidden layer meets it: gradients go to the parameters and to `x`, not to the edge features."""

    def __init__(self, workload: Workload, edge_dim: int, device: str) -> None:
        layout, self.nodes = workload.layout, workload.n
        width = layout.heads * layout.dim
        sources, targets = _edges(workload, device)
        self.edge_index = torch.stack([sources, targets])
        self.x, self.grad_out = (torch.randn(self.nodes, width, dtype=layout.dtype, device=device) for _ in range(2))
        self.edge_attr = torch.randn(len(sources), edge_dim, dtype=layout.dtype, device=device) if edge_dim else None
        self.options = {"in_channels": width, "out_channels": layout.dim, "heads": layout.heads}
        self.options |= {"edge_dim": edge_dim} if edge_dim else {}
        self.state = torch_geometric.nn.TransformerConv(**self.options).to(layout.dtype).state_dict()

        busiest = targets.bincount().argmax()[None]
        self.sample = torch.cat([torch.randint(self.nodes, (SAMPLED_NODES,), device=device), busiest]).unique()
        self.expected = self._exact_results()

    @property
    def nbytes(self) -> int:
        return sum(t.nbytes for t in (self.x, self.grad_out, self.edge_index, self.edge_attr) if t is not None)

    def layer(self, name: str) -> nn.Module:
        """PyG's layer, or ours on the engine called `name`."""
        if name == "pyg":
            layer = torch_geometric.nn.TransformerConv(**self.options)
        else:
            layer = TransformerConv(**self.options, engine=name)
        layer.load_state_dict(self.state)
        return layer.to(self.x)

    def step(self, layer: nn.Module, grad_out: Tensor) -> tuple[Tensor, ...]:
        return _step(layer, self.x, self.edge_index, self.edge_attr, grad_out)

    def error(self, layer: nn.Module) -> float:
        """The largest error in the sample's output and in the gradients that it causes, relative to their size."""
        grad_out = torch.zeros_like(self.grad_out).index_copy_(0, self.sample, self.grad_out[self.sample])
        found = self._comparable(*self.step(layer, grad_out))
        errors = [(a - b).abs().max() / b.abs().max() for a, b in zip(found, self.expected)]
        return torch.stack(errors).max().nan_to_num(torch.inf, torch.inf).item()

    def _exact_results(self) -> Sequence[Tensor]:
        """The edges into the sample decide its output."""
        chosen = torch.isin(self.edge_index[1], self.sample)
        edge_attr = None if self.edge_attr is None else self.edge_attr[chosen].double()
        grad_out = torch.zeros_like(self.grad_out, dtype=torch.float64)
        grad_out[self.sample] = self.grad_out[self.sample].double()
        layer = self.layer("pyg").double()
        return self._comparable(*_step(layer, self.x.double(), self.edge_index[:, chosen], edge_attr, grad_out))

    def _comparable(self, out: Tensor, grad_x: Tensor, *grad_parameters: Tensor) -> Sequence[Tensor]:
        """Biases are left out: the keys' has a gradient of zero, against which no error is small."""
        return [t.float() for t in (out.detach()[self.sample], grad_x, *grad_parameters) if t.dim() == 2]


def _edges(workload: Workload, device: str) -> tuple[Tensor, Tensor]:
    """Sources and targets, sorted by source as PyG's data sets are."""
    offset, columns = (t.flatten().long() for t in workload.csr(device))
    sources, order = columns.sort(stable=True)
    return sources, torch.repeat_interleave(offset.diff())[order]


def _step(layer: nn.Module, x: Tensor, edges: Tensor, edge_attr: Tensor | None, grad_out: Tensor) -> tuple[Tensor, ...]:
    x = x.detach().requires_grad_()
    out = layer(x, edges, edge_attr)
    return out, *torch.autograd.grad(out, [x, *layer.parameters()], grad_out)


def measure(graph: Graph, name: str, seconds: float) -> Row:
    layer, device = graph.layer(name), graph.x.device
    try:
        error = graph.error(layer)
        step_ms = median_ms(lambda: graph.step(layer, graph.grad_out), device, seconds=seconds)
        peak = graph.nbytes + peak_bytes(lambda: graph.step(layer, graph.grad_out), device)
    except RuntimeError as failure:
        if isinstance(failure, torch.OutOfMemoryError) or "allocate memory" in str(failure):
            return {"status": "out of memory"}
        raise
    if name != "pyg":
        peak += pattern_of(graph.edge_index, graph.nodes, graph.nodes, flipped=False).nbytes
    # PyG sums in the inputs' precision, so its error is shown but not judged.
    is_right = name == "pyg" or error <= TOLERANCE[graph.x.dtype]
    return {"status": "ok" if is_right else "wrong", "error": error, "step_ms": step_ms, "peak_bytes": peak}


def compare(name: str, edge_dim: int, args: argparse.Namespace) -> Iterator[Row]:
    """A row for each layer, again at half the size for as long as one runs out of memory."""
    size, fits = args.size, False
    while not fits:
        workload = WORKLOADS[name].sized(args.device, size)
        graph = Graph(workload, edge_dim, args.device)
        facts = {"workload": name, "nodes": graph.nodes, "edges": graph.edge_index.shape[1], "edge_dim": edge_dim}
        fits = True
        for layer in (*args.engines, "pyg"):
            row = facts | {"dtype": str(graph.x.dtype), "layer": layer} | measure(graph, layer, args.seconds)
            fits &= row["status"] != "out of memory" or workload.n <= SMALLEST
            gc.collect()
            torch.cuda.empty_cache()
            yield row
        del graph
        size /= 2


def table(rows: Sequence[Row]) -> str:
    def case(row: Row) -> tuple[str, int, int]:
        return row["workload"], row["nodes"], row["edge_dim"]

    peers = {case(row): row for row in rows if row["layer"] == "pyg" and row["status"] == "ok"}
    lines = [["Workload", "Nodes", "Edge dim", "Layer", "Step, ms", "Peak MiB", "Error", "Speed-up", "× less memory"]]
    lines.append(["---"] * len(lines[0]))
    for row in rows:
        figures = [row["status"]]
        if row["status"] == "ok":
            figures = [number(row["step_ms"]), number(row["peak_bytes"] / 2**20), f"{row['error']:.0e}"]
            if (peer := peers.get(case(row))) and peer is not row:
                figures += [f"{peer[figure] / row[figure]:.1f}" for figure in ("step_ms", "peak_bytes")]
        lines.append([*map(str, case(row)), row["layer"], *figures, *[""] * (5 - len(figures))])
    widths = [max(map(len, column)) for column in zip(*lines)]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    graphs = [name for name, workload in WORKLOADS.items() if workload.layout.node_major]
    add("--workloads", nargs="+", choices=graphs, default=["graph-hubs", "mesh-knn"])
    add("--engines", nargs="+", choices=["auto", "staged", "gather"], default=["auto"], help="for our layer")
    add("--edge-dims", nargs="+", type=int, default=[0, 16], help="widths of the edge features; 0 means none")
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--size", type=float, default=1.0, help="multiplies the nodes of the workloads")
    add("--seconds", type=float, default=0.3, help="time spent on each median")
    add("--json", type=Path, help="where to keep the results, which are written after every row")
    args = parser.parse_args(argv)
    if not 0 < args.size < float("inf") or min(args.edge_dims) < 0:
        parser.error("--size must be positive, and --edge-dims at least 0")
    if (args.device == "cuda" and not torch.cuda.is_available()) or (args.device == "cpu" and "gather" in args.engines):
        parser.error("--device cuda and --engines gather need a GPU and a CUDA build of torch")
    return args


def main(argv: list[str] | None = None) -> int:
    args = parse_arguments(argv)
    name = torch.cuda.get_device_name() if args.device == "cuda" else f"CPU, {torch.get_num_threads()} threads"
    machine = f"{name}, torch {torch.__version__}, PyG {torch_geometric.__version__}"
    rows: list[Row] = []
    for workload in args.workloads:
        for edge_dim in args.edge_dims:
            for row in compare(workload, edge_dim, args):
                rows.append(row)
                print(*(f"{key}={value}" for key, value in row.items()), file=sys.stderr, flush=True)
                if args.json:
                    args.json.write_text(json.dumps({"machine": machine, "rows": rows}, indent=1) + "\n")
    print(f"{machine}. A step is forward plus backward; memory includes the inputs and the pattern.\n\n{table(rows)}")
    return any(row["status"] == "wrong" for row in rows)


if __name__ == "__main__":
    sys.exit(main())
