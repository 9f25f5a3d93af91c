"""Trains a two-layer graph transformer, or GAT, to label the papers of a citation graph, such as Cora.

The file is an npz with the graph as `offset` and `columns`, word counts as `features`, integer `labels`, and the
boolean `train_mask`, `val_mask` and `test_mask`.
"""

import argparse
import sys
import zipfile
from pathlib import Path
from typing import NamedTuple

import numpy
import torch
from torch import Tensor, nn
from torch.nn import functional

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from csr_attention import Pattern, explain, sparse_attention

HEADS, HEAD_DIM = 4, 16
WIDTH = HEADS * HEAD_DIM
DROPOUT = 0.6
SPLITS = ("train_mask", "val_mask", "test_mask")


class Graph(NamedTuple):
    pattern: Pattern
    features: Tensor  # sparse, with rows that sum to 1
    labels: Tensor
    train: Tensor
    validation: Tensor
    test: Tensor


class GraphAttention(nn.Module):
    """Each node attends to its neighbours and to itself. Values are not projected: with few labels, that overfits."""

    def __init__(self, engine: str) -> None:
        super().__init__()
        self.engine = engine
        self.query, self.key = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, nodes: Tensor, pattern: Pattern) -> Tensor:
        query, key, value = (split_heads(x) for x in (self.query(nodes), self.key(nodes), nodes))
        out = sparse_attention(query, key, value, pattern, engine=self.engine)
        return out.transpose(1, 2).reshape(-1, WIDTH)


class GraphTransformer(nn.Module):
    epochs, learning_rate = 150, 0.01

    def __init__(self, words: int, classes: int, engine: str) -> None:
        super().__init__()
        self.embed = nn.Linear(words, WIDTH)
        self.layers = nn.ModuleList(GraphAttention(engine) for _ in range(2))
        self.classify = nn.Linear(WIDTH, classes)
        self.dropout = nn.Dropout(DROPOUT)

    def forward(self, features: Tensor, pattern: Pattern) -> Tensor:
        nodes = torch.sparse.mm(dropped(features, self.training), self.embed.weight.T) + self.embed.bias
        for layer in self.layers:
            nodes = functional.elu(layer(self.dropout(nodes), pattern))
        return self.classify(self.dropout(nodes))


class AdditiveAttention(nn.Module):
    """A GAT layer: an edge's score is the leaky sum of one learnt number for each of its ends."""

    def __init__(self, inputs: int, heads: int, dim: int, engine: str) -> None:
        super().__init__()
        self.heads, self.engine = heads, engine
        self.weight = nn.Parameter(nn.init.xavier_uniform_(torch.empty(inputs, heads * dim)))
        self.ends = nn.Parameter(torch.empty(heads, dim, 2).uniform_(-1, 1) * (6 / (dim + 1)) ** 0.5)
        self.bias = nn.Parameter(torch.zeros(heads * dim))

    def forward(self, nodes: Tensor, pattern: Pattern) -> Tensor:
        value = split_heads(dropped(nodes, self.training) @ self.weight, self.heads)
        query, key = (value @ self.ends).split(1, dim=3)
        out = sparse_attention(
            query, key, dropped(value, self.training), pattern, scale=1.0,
            product_mod=lambda q, k, edge, h, d: q + k,
            score_mod=lambda score, b, h, i, j: functional.leaky_relu(score, 0.2),
            dropout_p=DROPOUT if self.training else 0.0, engine=self.engine,
        )  # fmt: skip
        return out.transpose(1, 2).reshape(len(nodes), -1) + self.bias


class GAT(nn.Module):
    """With the sizes and rates of Velickovic et al., "Graph Attention Networks", 2018."""

    epochs, learning_rate = 500, 0.005

    def __init__(self, words: int, classes: int, engine: str) -> None:
        super().__init__()
        self.hidden, self.classify = AdditiveAttention(words, 8, 8, engine), AdditiveAttention(64, 1, classes, engine)

    def forward(self, features: Tensor, pattern: Pattern) -> Tensor:
        return self.classify(functional.elu(self.hidden(features, pattern)), pattern)


MODELS: dict[str, type[GraphTransformer | GAT]] = {"transformer": GraphTransformer, "gat": GAT}


def dropped(nodes: Tensor, training: bool) -> Tensor:
    """Dropout, of a dense or a sparse tensor."""
    if not nodes.is_sparse:
        return functional.dropout(nodes, DROPOUT, training)
    nodes = nodes.clone()
    nodes.values().copy_(dropped(nodes.values(), training))
    return nodes


def split_heads(nodes: Tensor, heads: int = HEADS) -> Tensor:
    """`[nodes, heads * dim]` as a `[1, heads, nodes, dim]` view."""
    return nodes.view(1, len(nodes), heads, -1).transpose(1, 2)


def load(path: Path, device: str) -> Graph:
    names = ("offset", "columns", "features", "labels", *SPLITS)
    with path.open("rb") as file:
        if not zipfile.is_zipfile(file):
            raise ValueError("it is not an npz file")
    with numpy.load(path) as file:
        if missing := [name for name in names if name not in file]:
            raise ValueError(f"it lacks the arrays {', '.join(missing)}")
        offset, columns, features, labels, *masks = (torch.from_numpy(file[name]).to(device) for name in names)
    pattern = Pattern(offset, columns).with_self_loops()
    nodes = pattern.shape[2]
    if features.dim() != 2 or len(features) != nodes or any(t.shape != (nodes,) for t in (labels, *masks)):
        raise ValueError(f"features, labels and the masks must each have one row for each of the {nodes} nodes")
    if not all(mask.any() for mask in masks):
        raise ValueError(f"each of {', '.join(SPLITS)} must select some node")
    features = functional.normalize(features.float(), p=1).to_sparse()
    return Graph(pattern, features, labels.long(), *(mask.bool() for mask in masks))


def train(graph: Graph, *, epochs: int | None = None, engine: str = "auto", kind: str = "transformer") -> float:
    """The test accuracy at the epoch with the best validation accuracy."""
    model = MODELS[kind](graph.features.shape[1], int(graph.labels.max()) + 1, engine).to(graph.labels.device)
    optimizer = torch.optim.Adam(model.parameters(), lr=model.learning_rate, weight_decay=5e-4)
    best_validation = best_test = 0.0
    for epoch in range(1, (epochs or model.epochs) + 1):
        logits = model.train()(graph.features, graph.pattern)
        loss = functional.cross_entropy(logits[graph.train], graph.labels[graph.train])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

        with torch.no_grad():
            is_right = model.eval()(graph.features, graph.pattern).argmax(1) == graph.labels
        validation, test = (is_right[mask].float().mean().item() for mask in (graph.validation, graph.test))
        if validation >= best_validation:
            best_validation, best_test = validation, test
        if epoch % 25 == 0:
            print(f"epoch {epoch:3}  loss {loss.item():.3f}  validation accuracy {validation:.1%}", flush=True)
    return best_test


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--model", choices=MODELS, default="transformer")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--engine", choices=["auto", "staged", "chunked", "gather"], default="auto")
    parser.add_argument("--epochs", type=int, help="by default 150 for the transformer and 500 for GAT")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    if args.epochs is not None and args.epochs < 1:
        parser.error(f"--epochs must be at least 1, got {args.epochs}")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU and a CUDA build of torch; use --device cpu")
    try:
        graph = load(args.file, args.device)
        heads = split_heads(torch.zeros(len(graph.labels), WIDTH, device=args.device))
        engine = explain(heads, heads, heads, graph.pattern, engine=args.engine).engine
    except (OSError, TypeError, ValueError, zipfile.BadZipFile) as error:
        parser.exit(2, f"error: cannot train on {args.file}: {error}\n")

    print(f"{graph.pattern}\nengine: {engine}")
    torch.manual_seed(args.seed)
    print(f"test accuracy {train(graph, epochs=args.epochs, engine=args.engine, kind=args.model):.1%}")


if __name__ == "__main__":
    main()
