"""Moves the nodes of a stored state to their new paths.

A path does not say where one key ends and the next begins: a module's keys hold dots, and nested
dicts spell the same. So a moved node is put where the live state would look for it.
"""

import collections
import itertools
from dataclasses import dataclass, field

from ..._arrays.lookup import derives_from
from ..._errors import IncompatibleError
from ..jax.nodes import NodeKind
from ..object_kind import Surveyed
from ..registry import object_kind
from ..values import GAP, Node, Value, child_path, children_of, encode_container, is_mapping, items_of, tag_of
from .paths import Moves, branches_of, prefixes_of


@dataclass
class _Branch:
    """A container's node that is being changed. It ends up of the same sort as like."""

    like: Node
    children: dict[Value, Node] = field(default_factory=dict)

    def close(self) -> Node:
        """What a rename has emptied is gone."""
        nodes = {
            key: child.close() if type(child) is _Branch else child for key, child in self.children.items()
        }
        nodes = {key: node for key, node in nodes.items() if node is not GAP}
        return node_like(self.like, nodes) if nodes else GAP


def node_like(like: Node, children: dict[Value, Node]) -> Node:
    """Returns the node of a container of the same sort, with other children."""
    tag = tag_of(like)
    if _is_sequence(like):
        items = [children.get(i, GAP) for i in range(max(children) + 1)]
        return like | {tag: items} if tag else items
    if tag:
        return like | {tag: encode_container(collections.OrderedDict(), children)["$ordered_dict"]}
    return encode_container({}, children)


def _is_sequence(node: Node) -> bool:
    return not is_mapping(node) and tag_of(node) != "$record"


class Tree:
    def __init__(self, moves: Moves, state: Value, survey: Surveyed) -> None:
        self._moves, self._state, self._survey = moves, state, survey
        self._taken: list[tuple[str, Node]] = []
        self._leaves = set(moves.leaves.values())
        self._keys: dict[str, dict[str, Value]] = {}

    def rearrange(self, stored: Node) -> Node:
        root = self._take_out(stored, "")
        for path, node in self._taken:
            if path:
                self._put(root, "", path, node)
            else:
                self._put_children(root, "", "", node)
        closed = root.close()
        return {} if closed is GAP else closed

    def _take_out(self, node: Node, path: str) -> _Branch:
        """Returns what stays of a container."""
        branch = _Branch(node)
        for key, child in (children_of(node) or {}).items():
            old = child_path(path, key)
            if self._moves.is_split(old):
                branch.children[key] = self._take_out(child, old)
            elif (new := self._moves.of(old)) == old:
                branch.children[key] = child
            elif new is not None:
                self._taken.append((new, child))
        return branch

    def _put(self, branch: _Branch, path: str, key: Value, node: Node) -> None:
        """Puts node at key below the branch at path. key may be several keys, joined by dots."""
        rest, live = str(key), self._live_keys(path)
        key, target = _as_key(branch, live, key), child_path(path, key)
        is_branch = target not in self._leaves and branches_of(node) is not None
        is_known = rest in live or key in branch.children
        starts = () if is_known else itertools.islice(prefixes_of(rest), 1, None)
        if start := next((start for start in starts if self._can_enter(branch, path, start)), None):
            inner = child_path(path, start)
            entered = self._enter(branch, _as_key(branch, live, start), inner, None)
            self._put(entered, inner, rest[len(start) + 1 :], node)
        elif is_branch and rest not in live and self._is_flat(path, rest, live):
            self._put_children(branch, path, rest, node)
        elif is_branch and (key in branch.children or self._is_module(target) or self._live_keys(target)):
            self._put_children(self._enter(branch, key, target, node), target, "", node)
        elif _holds_something(branch.children, key) or (_is_sequence(branch.like) and type(key) is not int):
            raise IncompatibleError(f"rename cannot put a value at {target}, where others are")
        else:
            branch.children[key] = node

    def _put_children(self, branch: _Branch, path: str, start: str, node: Node) -> None:
        for key, child in (children_of(node) or {}).items():
            self._put(branch, path, child_path(start, key) if start else key, child)

    def _can_enter(self, branch: _Branch, path: str, start: str) -> bool:
        inner, live = child_path(path, start), self._live_keys(path)
        if _as_key(branch, live, start) in branch.children:
            return inner not in self._leaves
        return start in live and (inner in self._survey.objects or inner in self._survey.containers)

    def _enter(self, branch: _Branch, key: Value, path: str, like: Node) -> _Branch:
        if key not in branch.children:
            live = self._survey.containers.get(path)
            if like is None or self._is_module(path) or isinstance(live, dict) == _is_sequence(like):
                like = [] if isinstance(live, list | tuple) and not hasattr(live, "_fields") else {}
            branch.children[key] = _Branch(like)
        elif type(branch.children[key]) is not _Branch:
            if path in self._leaves:
                raise IncompatibleError(f"rename cannot put values within {path}")
            branch.children[key] = _Branch(
                branch.children[key], dict(children_of(branch.children[key]) or {})
            )
        entered: _Branch = branch.children[key]
        return entered

    def _is_flat(self, path: str, rest: str, live: dict[str, Value]) -> bool:
        """Reports whether the keys at path go on past rest, as a module's do."""
        if self._is_module(path):
            return not rest.endswith("_extra_state")
        return any(key.startswith(f"{rest}.") for key in live)

    def _is_module(self, path: str) -> bool:
        return derives_from(type(self._survey.objects.get(path)), "torch.nn", "Module")

    def _live_keys(self, path: str) -> dict[str, Value]:
        if path not in self._keys:
            container = self._survey.containers.get(path) if path else dict(self._state)
            kind = object_kind(type(container))
            items = kind.items(container).items() if isinstance(kind, NodeKind) else items_of(container)
            self._keys[path] = {str(key): key for key, _ in items or ()}
        return self._keys[path]


def _as_key(branch: _Branch, live: dict[str, Value], key: Value) -> Value:
    """A path spells a number as it does a text."""
    if type(key) is str and key.isdecimal() and (_is_sequence(branch.like) or int(key) in branch.children):
        return int(key)
    return live.get(str(key), key)


def _holds_something(children: dict[Value, Node], key: Value) -> bool:
    return key in children and not (type(children[key]) is _Branch and children[key].close() is GAP)
