"""A checkpoint as it would be, had it been saved under the new paths."""

from collections.abc import Callable, Container, Iterator

from ..._engine.load import Candidate
from ..._errors import IncompatibleError
from ..._types import Rename
from ..object_kind import Surveyed
from ..stored.documents import read_document
from ..values import Node, Value, child_path, children_of, encode_container, is_mapping, tag_of
from .paths import Moves, branches_of, leaves_of, optimizer_paths, prefixes_of, rules_of
from .tree import Tree, node_like

_Move = Callable[[str], str | None]
_GRADIENT_START, _GRADIENT_END = "gradients.", ".grad"


class Renaming:
    """Only the documents change. Tensors keep the names that they are stored under."""

    def __init__(self, source: Candidate, rename: Rename, state: Value, survey: Surveyed, rank: int) -> None:
        """rank is the one whose document the load goes by."""
        self._source, self._rename, self._state, self._survey = source, rename, state, survey
        document = read_document(source, rank)
        self._moves = Moves(rename, document)
        self._check_rules_match(rank, document)
        self._own = {rank: self._renamed(document, self._moves)}

    def document(self, rank: int) -> Node:
        if rank in self._own:
            return self._own[rank]
        document = read_document(self._source, rank)
        return self._renamed(document, Moves(self._rename, document))

    def _check_rules_match(self, rank: int, document: Node) -> None:
        rules: list[str | None] = [None] if callable(self._rename) else [*rules_of(self._rename)]
        idle = [rule for rule in rules if rule not in self._moves.by_rule]
        # The stages of a pipeline each hold other paths.
        for other in (other for other in range(self._source.world_size) if idle and other != rank):
            used = Moves(self._rename, read_document(self._source, other)).by_rule
            idle = [rule for rule in idle if rule not in used]
        if idle:
            what = (
                "changes no path"
                if idle == [None]
                else f"names {', '.join(map(str, idle))}, which is no path"
            )
            example = next((f", such as {path}" for path, node in leaves_of(document) if tag_of(node)), "")
            raise IncompatibleError(
                f"rename {what} of the checkpoint. Its paths are written in full{example}"
            )

    def left_out(self) -> list[str]:
        """Returns the stored paths that the rename has sent to None."""
        return [old for old, new in self._moves.leaves.items() if new is None]

    def strays(self, unexpected: Container[str]) -> Iterator[str]:
        """Describes each rule that has sent nothing to where the state could take it."""
        keys, leaves = set(map(str, self._state)), self._moves.leaves

        def is_stray(old: str, new: str | None) -> bool:
            if new is None:
                return False
            if keys.isdisjoint(prefixes_of(new)):  # unless that key is simply not being loaded
                return old.partition(".")[0] != new.partition(".")[0]
            return any(start in unexpected for start in prefixes_of(new))

        for paths in self._moves.by_rule.values():
            if all(is_stray(old, leaves[old]) for old in paths):
                yield f"{paths[0]} is renamed to {leaves[paths[0]]}, which is not in the state"

    def _renamed(self, document: Node, moves: Moves) -> Node:
        move, optimizers = moves.of, optimizer_paths(document)
        state = _within(document["state"], "", optimizers, lambda node: _follow(node, move))
        return document | {
            "state": Tree(moves, self._state, self._survey).rearrange(state),
            "order_before_rename": {path: i for i, path in enumerate(moves.leaves.values())},
            "extras": dict(_extras(document, optimizers, move)),
            "optimizers": {
                path: _facts(facts, move)
                for path, facts in _keys(document.get("optimizers", {}), move).items()
            },
            "changed": {aspect: _keys(paths, move) for aspect, paths in document.get("changed", {}).items()},
            "shared": {
                path: move(first)
                for path, first in _keys(document.get("shared", {}), move).items()
                if move(first)
            },
            "buckets": {
                path: _paths(order, move) for path, order in _keys(document.get("buckets", {}), move).items()
            },
            **{name: _keys(document.get(name, {}), move) for name in ("objects", "loaders")},
            **{name: _paths(document.get(name, []), move) for name in ("replicated", "cleared_gradients")},
        }


def sources_of(rename: Rename | None) -> list[str]:
    """Returns the starts of the stored paths that it may move. The empty one stands for all."""
    return [""] if callable(rename) else list(rules_of(rename or {}))


def _moved(name: Value, move: _Move) -> Value:
    """A parameter may go by its position."""
    return move(name) if isinstance(name, str) else name


def _keys(items: dict[Value, Node], move: _Move) -> dict[Value, Node]:
    return {new: item for key, item in items.items() if (new := _moved(key, move)) is not None}


def _paths(names: list[Value], move: _Move) -> list[Value]:
    return [new for name in names if (new := _moved(name, move)) is not None]


def _facts(facts: Node, move: _Move) -> Node:
    if "groups" not in facts:
        return facts
    groups = {where: [_paths(names, move) for names in own] for where, own in facts["groups"].items()}
    return facts | {"groups": groups, "shapes": _keys(facts["shapes"], move)}


def _extras(document: Node, optimizers: set[str], move: _Move) -> Iterator[tuple[str, Node]]:
    for path, node in document.get("extras", {}).items():
        if path.startswith(_GRADIENT_START) and path.endswith(_GRADIENT_END):
            if name := move(path[len(_GRADIENT_START) : -len(_GRADIENT_END)]):
                yield _GRADIENT_START + name + _GRADIENT_END, node
        elif new := move(path):
            is_by_name = path.endswith(".state") and path.removesuffix(".state") in optimizers
            yield new, _entries(node, move) if is_by_name else _follow(node, move)


def _entries(node: Node, move: _Move) -> Node:
    return encode_container({}, _keys(children_of(node) or {}, move))


def _follow(node: Node, move: _Move) -> Node:
    """Renames the parameters in every part of an optimizer's state that has PyTorch's layout."""
    if not (is_mapping(node) and {"state", "param_groups"} <= (children_of(node) or {}).keys()):
        return _with_children(node, lambda _, child: _follow(child, move))

    def in_group(key: Value, child: Node) -> Node:
        return _paths(child, move) if key == "params" and type(child) is list else child

    def in_state(key: Value, child: Node) -> Node:
        if key == "param_groups":
            return _with_children(child, lambda _, group: _with_children(group, in_group))
        return _entries(child, move) if key == "state" and is_mapping(child) else child

    return _with_children(node, in_state)


def _within(node: Node, path: str, paths: set[str], change: Callable[[Node], Node]) -> Node:
    """Changes the nodes at those paths."""
    if path in paths:
        return change(node)
    if path and not any(other.startswith(f"{path}.") for other in paths):
        return node
    return _with_children(node, lambda key, child: _within(child, child_path(path, key), paths, change))


def _with_children(node: Node, change: Callable[[Value, Node], Node]) -> Node:
    children = branches_of(node)
    if children is None:
        return node
    return node_like(node, {key: change(key, child) for key, child in children.items()})
