"""The registries through which torch takes an object apart, and joins several into a batch."""

from collections.abc import Callable
from typing import Any

from torch.utils import _pytree
from torch.utils.data._utils.collate import default_collate_fn_map


def register_tree(
    cls: type,
    name: str,
    flatten: Callable[[Any], tuple[dict[str, Any], list[Any]]],
    unflatten: Callable[[dict[str, Any], list[Any]], Any],
) -> None:
    """`flatten` gives named leaves, and facts that JSON can hold. Exported programs store both, and `name`."""

    def leaves_and_context(node: Any) -> tuple[list[Any], list[Any]]:
        leaves, facts = flatten(node)
        return list(leaves.values()), [" ".join(leaves), *facts]

    def with_keys(node: Any) -> tuple[list[tuple[Any, Any]], list[Any]]:
        leaves, context = leaves_and_context(node)
        return list(zip(map(_pytree.GetAttrKey, context[0].split()), leaves)), context

    _pytree.register_pytree_node(
        cls,
        leaves_and_context,
        lambda leaves, context: unflatten(dict(zip(context[0].split(), leaves)), context[1:]),
        serialized_type_name=name,
        flatten_with_keys_fn=with_keys,
    )


def register_collation(cls: type, join: Callable[[Any], Any]) -> None:
    """How a `DataLoader` makes a batch of such objects by default."""
    default_collate_fn_map[cls] = lambda batch, collate_fn_map=None: join(batch)
