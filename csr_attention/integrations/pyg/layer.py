"""What the layers share: the choice between a fused route and PyG's own message passing."""

from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import torch
import torch_geometric.nn
from torch import Tensor
from torch_geometric.nn import MessagePassing
from torch_geometric.typing import Adj, SparseTensor

from ...call import checks
from ...pattern import Pattern
from ...runtime.private import is_traced, script_overload
from .cpu import ByEdges, ByStages, has_few_messages
from .fusion import GENERATED, can_fuse, has_message_hooks, is_linear_map, is_pygs
from .graphs import Reading, can_convert, check_graph, edges_of, pattern_of
from .readings import warn_once
from .routes import ByPattern, Route

if TYPE_CHECKING:
    from typing import overload as overload

    Graph: TypeAlias = Tensor | Pattern | SparseTensor
    Result: TypeAlias = Any
else:  # TorchScript reads these
    overload, Graph = script_overload, Adj
    Result = Tensor | tuple[Tensor, tuple[Tensor, Tensor]] | tuple[Tensor, SparseTensor]


class Step(NamedTuple):
    """One call of a layer, once its nodes are projected."""

    nodes: tuple[Any, ...]  # as `_pass_messages` takes them; the first is `[n, H * D]`
    reading: Reading
    with_weights: bool
    may_fuse: bool = True


class Layer(MessagePassing):
    """Comes before PyG's layer among the bases. Its subclasses supply `_pass_messages` and `_fused`.

    Both return the output, with heads and channels as its last dimensions, the graph that the weights follow, and
    the weights, `[E, H]`. They also name PyG's class as `_original`.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """PyG gives explainers the method that its generated one replaced. An inherited one ignores their masks."""
        super().__init_subclass__(**kwargs)
        for name in GENERATED:
            if is_pygs(name, getattr(cls, name)):
                setattr(cls, name, getattr(MessagePassing, name))

    def __init__(self, *args: Any, engine: str = "auto", **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.engine = engine

    def _run(self, graph: Graph, edge_attr: Tensor | None, step: Step) -> tuple[Tensor, Any, Tensor | None]:
        """The output, the graph that the weights follow, and the weights."""
        nodes, reading, with_weights, may_fuse = step
        if not isinstance(graph, SparseTensor):
            check_graph(graph, reading, nodes[0].device)
        fuses = may_fuse and can_fuse(self, self._original) and not (torch.is_tensor(edge_attr) and edge_attr.dim() > 2)
        if isinstance(graph, Pattern):
            warn_once(self, graph, flipped=reading.flipped, per_edge=edge_attr is not None or with_weights)
            if fuses and reading.loops is None and not self._goes_by_edges(graph, step):
                return self._fused(self._route(graph, step), graph, edge_attr, step)
            return self._run_on_edges(graph, edge_attr, step)
        if fuses and can_convert(graph) and (graph.layout == torch.strided or self._takes(graph, edge_attr, step)):
            return self._fused(self._route(graph, step), graph, edge_attr, step)
        pass_messages = self._pass_messages_eagerly if has_message_hooks(self) else self._pass_messages
        return pass_messages(graph, edge_attr, *nodes)

    def _route(self, graph: Tensor | Pattern, step: Step) -> Route:
        if not isinstance(graph, Pattern):
            if self._goes_by_edges(graph, step):
                return ByEdges(graph, step.reading)
            graph = pattern_of(graph, step.reading)
        return (ByStages if self._is_on_plain_cpu(step) else ByPattern)(graph, self.engine)

    def _goes_by_edges(self, graph: Tensor | Pattern, step: Step) -> bool:
        return self._is_on_plain_cpu(step) and has_few_messages(graph, step.reading, step.nodes[0].shape[1])

    def _is_on_plain_cpu(self, step: Step) -> bool:
        return step.nodes[0].is_cpu and self.engine == "auto" and not is_traced(step.nodes[0])

    def _run_on_edges(
        self, pattern: Pattern, edge_attr: Tensor | None, step: Step
    ) -> tuple[Tensor, Any, Tensor | None]:
        edges, rows = edges_of(pattern, flipped=step.reading.flipped)
        out, edges, weights = self._run(
            edges, edge_attr if edge_attr is None or rows is None else edge_attr[rows], step
        )
        if step.reading.loops is not None:
            return out, edges, weights
        if rows is not None and weights is not None:
            weights = weights.new_zeros(pattern.num_slots, self.heads).index_copy(0, rows, weights)
        return out, pattern, weights

    @torch.compiler.disable
    def _pass_messages_eagerly(self, *inputs: Any) -> Any:
        """In compiled code PyG skips its hooks."""
        return self._pass_messages(*inputs)

    def _takes(self, adjacency: Tensor, edge_attr: Tensor | None, step: Step) -> bool:
        """Whether this call on a sparse tensor can be fused."""
        raise NotImplementedError

    def _fused(
        self, route: Route, graph: Any, edge_attr: Tensor | None, step: Step
    ) -> tuple[Tensor, Any, Tensor | None]:
        raise NotImplementedError

    def _dropout_p(self) -> float:
        return self.dropout if self.training else 0.0

    def _joined_heads(self, out: Tensor) -> Tensor:
        return out.reshape(-1, self.heads * self.out_channels) if self.concat else out.mean(-2).flatten(0, -2)

    def _projects_edges(self, edge_attr: Tensor) -> bool:
        """Whether `lin_edge` may be applied by way of its weight. A lazy one gets its size here."""
        lin_edge = self.lin_edge
        is_pygs_own = type(lin_edge) is torch_geometric.nn.Linear
        if is_pygs_own and isinstance(lin_edge.weight, torch.nn.UninitializedParameter) and edge_attr.dim() == 2:
            lin_edge.initialize_parameters(lin_edge, (edge_attr,))
        return is_linear_map(lin_edge)


def check_nodes(*both: Any) -> None:
    for nodes in both:
        if not isinstance(nodes, Tensor) or nodes.dim() != 2:
            found = list(nodes.shape) if isinstance(nodes, Tensor) else nodes
            raise ValueError(f"x must be [nodes, channels], or a pair of such tensors, got {found}")


def check_features(edge_attr: Tensor, edges: int, width: int, device: torch.device) -> None:
    checks.check_float("edge_attr", edge_attr, device)
    if edge_attr.shape != (edges, width):
        raise ValueError(
            f"edge_attr must be [edges, edge_dim], here [{edges}, {width}], got {list(edge_attr.shape)}; "
            "pass edge_attr[:, None] for one number per edge"
        )
