"""A pytree nests its keys, where a PyTorch module or a safetensors file joins them with dots.

Both spell the same paths, so a load takes either for the other.
"""

from ..._arrays.lookup import derives_from
from .. import records, values
from ..classes import name_of
from ..registry import is_functional, live_parts, object_kind
from ..values import GAP, Node, Value, children_of, encode_pairs, is_mapping, tag_of
from .nodes import CLASS, NodeKind
from .variables import KIND as VARIABLES

# Stands for a part without arrays, such as Optax's EmptyState, which a list of tensors cannot have.
AS_IT_IS: Node = {"$as_it_is": None}
_WAS_JOINED = "was_joined"


def nested_as(value: Value, node: Node) -> Node:
    """Returns the node, with its keys as the live value has them."""
    if derives_from(type(value), "torch.nn", "Module") and is_mapping(node):
        stored = children_of(node) or {}
        return _mapping(_joined(stored, "")) if any(map(_is_tree_of_arrays, stored.values())) else node
    if type(node) is list:
        is_foreign = type(value) is tuple
    else:
        is_foreign = is_mapping(node) and CLASS not in node
    return _split(value, node) if is_foreign and is_functional(value) else node


def _mapping(nodes: dict[Value, Node]) -> Node:
    return {"$dict": encode_pairs(nodes)}


def _is_tree_of_arrays(node: Node) -> bool:
    children = children_of(node)
    return bool(children) and all(
        tag_of(child) == "$jax" or _is_tree_of_arrays(child) for child in (children or {}).values()
    )


def _joined(nodes: dict[Value, Node], prefix: str) -> dict[Value, Node]:
    joined: dict[Value, Node] = {}
    for key, node in nodes.items():
        if _is_tree_of_arrays(node):
            joined |= _joined(children_of(node) or {}, f"{prefix}{key}.")
        else:
            joined[f"{prefix}{key}"] = node
    return joined


def _split(value: Value, node: Node) -> Node:
    kind, stored = object_kind(type(value)), children_of(node) or {}
    if isinstance(kind, NodeKind) and kind is not VARIABLES:
        items = kind.items(value)
    else:
        items = records.fields_of(value) if kind is records.KIND else dict(values.items_of(value) or ())
    keys = {str(key): key for key in items}
    nodes: dict[Value, Node] = {}
    below: dict[Value, dict[Value, Node]] = {}
    for key, child in stored.items():
        first, _, rest = str(key).partition(".")
        if key in items or first not in keys or (rest and first in stored):
            nodes[key] = child
        elif rest:
            below.setdefault(keys[first], {})[rest] = child
        else:
            nodes[keys[first]] = child
    if not (items and (below or _WAS_JOINED in node or kind is records.KIND or type(node) is list)):
        return node if nodes.keys() == stored.keys() else _mapping(nodes)
    nodes |= {key: _mapping(children) | {_WAS_JOINED: True} for key, children in below.items()}
    for key, item in items.items():
        if nodes.get(key, GAP) is GAP and _is_empty(item):
            nodes[key] = AS_IT_IS
    if kind is records.KIND:
        return {"$record": encode_pairs(nodes), "class": name_of(type(value))}
    if isinstance(value, list | tuple) and all(type(key) is int for key in nodes):
        return [nodes.get(i, GAP) for i in range(max(nodes, default=-1) + 1)]
    return _mapping(nodes)


def _is_empty(value: Value) -> bool:
    kind = object_kind(type(value))
    if kind and kind.is_container:
        return all(map(_is_empty, kind.contents(value)))
    return value is None or (callable(value) and next(live_parts(value), None) is None)
