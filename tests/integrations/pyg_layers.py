"""Our layers beside PyG's in float64."""

import pytest
import torch
import torch_geometric as pyg
from torch.testing import assert_close

from csr_attention.integrations import pyg as integration

NODES, EDGES, WIDTH, HEADS, DIM, EDGE_DIM = 30, 200, 12, 2, 16, 5

kinds = pytest.mark.parametrize("kind", integration.__all__)


def pair(device, in_channels=WIDTH, engine="auto", subclass=lambda base: base, kind="TransformerConv", **options):
    theirs = subclass(getattr(pyg.nn, kind))(in_channels, DIM, HEADS, **options)
    ours = subclass(getattr(integration, kind))(in_channels, DIM, HEADS, engine=engine, **options).to(device)
    if getattr(theirs, "bias", None) is not None:
        torch.nn.init.normal_(theirs.bias)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs.double()


def random_edges(sources=NODES, targets=NODES):
    """Unsorted, with repeats and loops, and with none into the last target."""
    edges = torch.stack([torch.randint(sources, (EDGES - 20,)), torch.randint(targets - 1, (EDGES - 20,))])
    edges[:, :3] = torch.tensor([0, 2, 2])
    return torch.cat([edges, edges[:, :20]], dim=1)


def close(ours, theirs):
    assert_close(ours.double().cpu(), theirs.double().cpu(), atol=5e-5, rtol=1e-4)


def assert_same_step(ours, theirs, nodes, edge_index, *, with_weights=False, our_graph=None):
    """The output, the weights if asked for, and the gradients of all inputs and parameters."""
    features = [torch.randn(edge_index.shape[1], EDGE_DIM)] if ours.edge_dim else []
    results = []
    for conv, graph in ((ours, edge_index if our_graph is None else our_graph), (theirs, edge_index)):
        like = next(conv.parameters())
        inputs = [t.to(like, copy=True).requires_grad_() for t in (*nodes, *features)]
        x = inputs[0] if len(nodes) == 1 else tuple(inputs[:2])
        out = conv(x, graph.to(like.device), *inputs[len(nodes) :], return_attention_weights=with_weights or None)
        outputs = [out[0], out[1][1]] if with_weights else [out]
        loss = sum(t.sin().sum() for t in outputs)
        if with_weights and getattr(conv, "add_self_loops", False):
            outputs.append(out[1][0])
        results.append([*outputs, *torch.autograd.grad(loss, [*inputs, *conv.parameters()], materialize_grads=True)])
    for found, expected in zip(*results, strict=True):
        close(found, expected)
