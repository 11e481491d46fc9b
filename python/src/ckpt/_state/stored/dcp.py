"""What ckpt.dcp has stored: flat names, each written by any one rank, and their paths."""

import base64
import contextlib
import functools
import importlib
import io
import pickle
import re
from collections.abc import Callable, Mapping, Sequence

from ..._arrays.view import form_of
from ..._engine.load import Candidate, Stored
from .. import attributes, families
from ..object_kind import Surveyed
from ..values import Node, Value, child_path, children_of, class_of, encode_bytes
from .dcp_optimizers import Branch, name_parameters
from .nodes import dict_node, new_document, without_ddp

FORMAT = 1
# How DCP spells a key that may have been a number, a tuple or a constant.
_MAYBE_NOT_TEXT = re.compile(r"-?\d[\d.e+-]*|\(.*\)|None|True|False")


def is_dcps(document: Node) -> bool:
    return isinstance(document, dict) and document.get("dcp") == FORMAT


def as_state(candidate: Candidate, state: Value, survey: Surveyed) -> Candidate:
    """All ranks see the same state, and each its own generators."""
    documents = [candidate.values(rank) for rank in range(candidate.world_size)]
    leaves, empty = _leaves(documents)
    paths: dict[str, Sequence[str | int]] = {}
    integers: dict[str, list[int]] = {}
    shared = new_document(None)
    for document in documents:
        paths |= document["paths"]
        integers |= document.get("integer_keys", {})
        shared["objects"] |= document["values"].get("objects", {})
    tree = Branch()
    for name in (name for name in paths | leaves if name in leaves):
        tree.put(paths.get(name, [name]), integers.get(name, ()), leaves[name])
    for path, places in (pair for document in documents for pair in document.get("empty_dicts", ())):
        tree.put(path, places, Branch())
    shared["optimizers"] = name_parameters(
        tree, survey, lambda name: empty.get(name) or candidate.catalog()[name]
    )
    shared["state"] = _finish(tree, "", lambda: state, survey)
    return candidate.adapted(
        lambda rank: shared | {"generators": documents[rank]["values"].get("generators")}, empty
    )


def fit_import(candidate: Candidate, document: Node, state: Value, survey: Surveyed) -> Node:
    """An import may be of DCP's own folder, which has the same gaps: keys as text, and its names."""
    tree = _as_branch(document["state"])
    if not isinstance(tree, Branch):
        return document
    named = name_parameters(tree, survey, lambda name: candidate.catalog()[name])
    nodes = _finish(tree, "", lambda: state, survey)
    return document | {"state": nodes, "optimizers": document.get("optimizers", {}) | named}


def _as_branch(node: Node) -> Value:
    is_list = type(node) is list and any(type(item) is dict for item in node)
    if not is_list and class_of(node) is not dict:
        return node
    branch = Branch({key: _as_branch(child) for key, child in (children_of(node) or {}).items()})
    branch.is_list = is_list
    return branch


def _leaves(documents: list[Node]) -> tuple[dict[str, Node], dict[str, Stored]]:
    """Returns the nodes by name, and the tensors that have no elements and so are not stored."""
    leaves: dict[str, Node] = {}
    empty: dict[str, Stored] = {}
    for document in documents:
        for name, tensor in document["tensors"].items():
            dtype, shape = tensor["dtype"], tuple(tensor["shape"])
            form = form_of(dtype, 1, shape)
            leaves[name] = {"$dtensor" if name in leaves else "$tensor": name}
            if form.packed:
                leaves[name]["dtype"] = dtype
            if 0 in shape:
                empty[name] = Stored(form.dtype, form.shape)
        leaves |= children_of(document["values"]["state"]) or {}
        for name, text in document["bytes"].items():
            leaves[name] = {"$pickle": encode_bytes(pickle.dumps(_Serialized(base64.b64decode(text))))}
    return leaves, empty


class _Serialized:
    """What a planner has serialized itself. It unpickles to the value, so it needs allow_pickle."""

    def __init__(self, data: bytes) -> None:
        self._data = data

    def __reduce__(self) -> tuple[Value, ...]:
        return _deserialize, (self._data,)


def _deserialize(data: bytes) -> Value:
    return importlib.import_module("torch").load(io.BytesIO(data), weights_only=False)


def _finish(item: Value, path: str, live: Callable[[], Value], survey: Surveyed) -> Node:
    """live returns what the state has there. It is called only to learn of keys that were not text."""
    if not isinstance(item, Branch):
        return item
    contents = functools.cache(lambda: _contents(live()))
    nodes = {}
    for step, child in item.items():
        key = step
        if type(step) is str and _MAYBE_NOT_TEXT.fullmatch(step):
            key = _live_key(step, contents())
        nodes[key] = _finish(child, child_path(path, key), functools.partial(_item, contents, key), survey)
    if item.is_list:
        return [nodes.get(index, {}) for index in range(max(nodes, default=-1) + 1)]
    return dict_node(without_ddp(nodes, path, survey))


def _contents(value: Value) -> Mapping[Value, Value]:
    if attributes.is_stateful(type(value)) and not families.is_optimizer(value):
        with contextlib.suppress(AttributeError, RuntimeError):  # it may have no state before its first step
            value = value.state_dict()
    return dict(enumerate(value)) if type(value) is list else value if isinstance(value, Mapping) else {}


def _item(contents: Callable[[], Mapping[Value, Value]], key: Value) -> Value:
    return contents().get(key)


def _live_key(step: str, live: Mapping[Value, Value]) -> Value:
    """An older checkpoint does not say which keys were integers, as MultiStepLR's milestones are."""
    if step in live or not live:
        return step
    if re.fullmatch(r"-?\d+", step) and type(next(iter(live))) is int:
        return int(step)
    return next((key for key in live if str(key) == step), step)
