"""Tensors that are made of other tensors: wrapper subclasses, such as torchao's, and sparse ones."""

import importlib
import sys
from collections.abc import Iterable

from .._arrays.lookup import derives_from
from .._arrays.torch import is_wrapper_class
from .._arrays.view import Array, Unsupported
from . import containers
from .classes import find_class, name_of
from .object_kind import Filling, ObjectKind, Replacement, Saving, Writer
from .values import Node, Value, child_path, children_of, tag_of

SPARSE = "$sparse"


class WrapperTensorKind(ObjectKind):
    is_container, tag = True, "$wrapper"

    def owns(self, cls: type) -> bool:
        return is_wrapper_class(cls)

    def encode(self, walk: Saving, value: Value, path: str, writer: Writer) -> Node:
        return {
            self.tag: [
                [name, walk.encode(part, child_path(path, name), writer)]
                for name, part in _parts(value).items()
            ],
            "class": name_of(type(value)),
            "shape": list(value.shape),
            "stride": list(value.stride()),
            # Only a load that has no such tensor to fill needs it.
            "context": walk.try_encode([value.__tensor_flatten__()[1]], f"{path}.context", writer),
        }

    def fill(self, walk: Filling, value: Value, node: Node, path: str) -> Replacement | None:
        if tag_of(node) != self.tag or node["class"][1] != type(value).__qualname__:
            raise Unsupported(f"a {type(value).__qualname__} here, and not in the checkpoint")
        stored, parts = children_of(node) or {}, _parts(value)
        if parts.keys() != stored.keys():
            raise Unsupported(f"made of {list(parts)} here, and of {list(stored)} in the checkpoint")
        if node["shape"] != list(value.shape):  # its parts may be packed in any way, so it cannot be resized
            raise Unsupported(f"of shape {list(value.shape)} here, and {node['shape']} in the checkpoint")
        containers.fill_items(walk, parts, stored, path)
        return None

    def make(self, walk: Filling, node: Node, path: str, like: Value, parameter: Array) -> Value:
        cls: Value = find_class(node["class"], self.owns)
        is_alike = type(like) is cls
        if not is_alike and node["context"] is None:
            raise Unsupported(f"a {cls.__qualname__}, which a load cannot make; make it before the load")
        context = (
            like.__tensor_flatten__()[1] if is_alike else walk.make(node["context"], f"{path}.context")[0]
        )
        likes = _parts(like) if is_alike else {}
        parts = {
            name: walk.make(part, child_path(path, name), likes.get(name))
            for name, part in (children_of(node) or {}).items()
        }
        return cls.__tensor_unflatten__(
            parts, context, sys.modules["torch"].Size(node["shape"]), tuple(node["stride"])
        )

    def contents(self, value: Value) -> Iterable[Value]:
        return _parts(value).values()


def _parts(tensor: Array) -> dict[str, Array]:
    return {name: getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]}


def is_sparse(value: Value) -> bool:
    return derives_from(type(value), "torch", "Tensor") and bool(value.is_sparse)


def encode_sparse(walk: Saving, tensor: Array, path: str, writer: Writer) -> Node:
    # private: the public calls want it coalesced, which would change the order of later sums
    parts = {"indices": tensor._indices(), "values": tensor._values()}
    return {
        SPARSE: [[name, walk.encode(part, child_path(path, name), writer)] for name, part in parts.items()],
        "shape": list(tensor.shape),
        "is_coalesced": tensor.is_coalesced(),
    }


def make_sparse(walk: Filling, node: Node, path: str) -> Array:
    """The result shares the memory of its parts, which are read later."""
    parts = [walk.make(part, child_path(path, name)) for name, part in (children_of(node) or {}).items()]
    return importlib.import_module("torch").sparse_coo_tensor(
        *parts, node["shape"], check_invariants=False, is_coalesced=node["is_coalesced"]
    )


KIND = WrapperTensorKind()
