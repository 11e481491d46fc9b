"""Shows dcp.load a checkpoint that ckpt.dcp has not written, as if it had."""

from collections.abc import Iterator, Mapping

from .._arrays.view import LIBRARY_NAMES
from .._engine.load import Candidate
from .._errors import IncompatibleError
from .._state.stored.dcp import FORMAT
from .._state.stored.documents import as_state, read_document
from .._state.stored.nodes import dict_node, new_document
from .._state.stored.parts import some
from .._state.stored.reading import differing_among_ranks
from .._state.survey import Survey
from .._state.values import Node, Value, child_path, children_of, is_mapping, tag_of, valid_text
from .._types import Ranks
from ._trees import Path

_TENSORS = ("$tensor", "$dtensor")


def as_dcp(candidate: Candidate, state: Value, rank: int, world_size: int) -> Node:
    """Returns one document with all that this rank may load. state is the one that DCP is filling."""
    candidate = as_state(candidate, state, Survey(dict(state)), Ranks())
    is_resized = candidate.world_size != world_size
    document = read_document(candidate, 0 if is_resized else rank)
    stored = children_of(document["state"]) or {}
    keys = [key for key in stored if not state or any(str(key) == str(own) for own in state)]
    _check_nothing_is_left_behind(document, keys)
    if is_resized and (paths := differing_among_ranks(candidate, document, keys)):
        raise IncompatibleError(f"the {candidate.world_size} ranks that saved it differ in {some(paths)}")

    tensors, values, paths_by_name, integer_keys = {}, {}, {}, {}
    for path, integers, node in _flatten(
        dict_node({key: stored[key] for key in keys}), (), [], state, document
    ):
        name = ".".join(map(str, path))
        paths_by_name[name], integer_keys[name] = path, integers
        if tag_of(node) in _TENSORS:
            tensors[name] = _describe_tensor(candidate, node)
        else:
            values[name] = node
    return {
        "dcp": FORMAT,
        "tensors": tensors,
        "values": new_document(dict_node(values)),
        "bytes": {},
        "paths": paths_by_name,
        "integer_keys": integer_keys,
    }


def _check_nothing_is_left_behind(document: Node, keys: list[Value]) -> None:
    """Whoever loads an optimizer goes on training, and needs what no state_dict has a place for."""
    below = tuple(f"{key}." for key in keys)
    if any(f"{path}.".startswith(below) for path in document["optimizers"]):
        extras = [path for path in document.get("extras", ()) if path.startswith(("gradients.", *below))]
        if extras:
            raise IncompatibleError(f"dcp.load has no place for {some(extras, 3)}; load it with saver.load")


def _describe_tensor(candidate: Candidate, node: Node) -> Node:
    name = node[tag_of(node)]
    stored = candidate.catalog()[valid_text(name)]
    shape = stored.shape[:-1] if "dtype" in node else stored.shape
    return {"name": name, "dtype": node.get("dtype") or LIBRARY_NAMES[stored.dtype], "shape": list(shape)}


def _flatten(
    node: Node, path: Path, integers: list[int], live: Value, document: Node
) -> Iterator[tuple[Path, list[int], Node]]:
    """Goes as deep as DCP does: into every dict, and into the lists that hold a dict or a tensor."""
    if _is_leaf(node):
        yield path, integers, node
        return
    children = children_of(node) or {}
    if keys := _keys_of_parameters(children):
        if "groups" in document["optimizers"].get(".".join(map(str, path)), ()):
            children = _as_live_optimizer(children, live, {k: _name_in_module(k, document) for k in keys})
        elif all(type(key) is int for key in keys):
            children = _as_live_optimizer(children, live, _names_by_position(keys, live))
    items = live.items() if isinstance(live, Mapping) else enumerate(live) if type(live) is list else ()
    likes = {str(key): item for key, item in items}
    for key, child in children.items():
        step = key if type(node) is list else str(key)
        places = [*integers, len(path)] if type(key) is int and type(node) is not list else integers
        yield from _flatten(child, (*path, step), places, likes.get(str(key)), document)


def _is_leaf(node: Node) -> bool:
    if type(node) is list:
        return all(_is_leaf(item) and tag_of(item) not in _TENSORS for item in node)
    return not is_mapping(node)


def _keys_of_parameters(optimizer: Value) -> list[Value]:
    """Returns nothing unless it is an optimizer's state, or the nodes of one."""
    groups = optimizer.get("param_groups") if isinstance(optimizer, Mapping) else None
    own = [(children_of(group) or {}).get("params") for group in groups] if type(groups) is list else []
    return [key for keys in own if type(keys) is list for key in keys if type(key) in (int, str)]


def _names_by_position(positions: list[Value], live: Value) -> dict[Value, Value]:
    """An older checkpoint, or an import, does not name the parameters."""
    names = _keys_of_parameters(live)
    return dict(zip(positions, names if len(names) == len(positions) else positions, strict=True))


def _as_live_optimizer(
    stored: dict[Value, Node], live: Value, names: dict[Value, Value]
) -> dict[Value, Node]:
    """Lays it out as the live state is: by position, or by name as get_state_dict does, flat or not."""
    live = live if isinstance(live, Mapping) else {}
    groups = [children_of(group) or {} for group in stored["param_groups"]]
    if any(type(key) is int for key in _keys_of_parameters(live)):
        names = {key: i for i, key in enumerate(names)}
    entries = {
        names.get(path, path): entry for path, entry in (children_of(stored.get("state")) or {}).items()
    }
    groups = [group | {"params": [names[path] for path in group["params"]]} for group in groups]
    if not any(str(key).startswith("param_groups.") for key in live):
        return stored | {"state": dict_node(entries), "param_groups": list(map(dict_node, groups))}
    flat = {
        f"state.{name}.{key}": node
        for name in entries
        for key, node in (children_of(entries[name]) or {}).items()
    }
    for group in groups:
        for name in group.pop("params"):
            flat |= {child_path(f"param_groups.{name}", key): node for key, node in group.items()}
    return flat


def _name_in_module(path: Value, document: Node) -> Value:
    module = str(path)
    while module and module not in document["objects"]:
        module = module.rpartition(".")[0]
    return path.removeprefix(f"{module}.") if module else path
