"""Values that are not data: code in an object's state_dict, and pickles that refer to the live state."""

import base64
import copyreg
import functools
import inspect
import io
import pickle
from collections.abc import Callable

from .._arrays.view import Unsupported
from .object_kind import Surveyed
from .values import Node, Value, encode_bytes

_ITSELF = ""


def name_of_code(value: Value) -> str | None:
    """Returns None for all but functions, methods and classes."""
    while isinstance(value, functools.partial):
        value = value.func
    while hasattr(value, "__wrapped__") and type(value).__module__.startswith("jax"):  # as jax.nn.relu is
        value = value.__wrapped__
    return value.__qualname__ if inspect.isroutine(value) or inspect.isclass(value) else None


def encode_pickle(value: Value, survey: Surveyed) -> Node:
    """An ordinary object is stored as its class and its state, so that a load can fill a live one."""
    anchors = {id(anchor): path for path, anchor in reversed(survey.anchors().items()) if anchor is not value}
    state = _ordinary_state(value)
    if state is None:
        return {"$pickle": _dump(value, anchors)}
    return {"$pickle": _dump(type(value), {}), "state": _dump(state, anchors | {id(value): _ITSELF})}


def decode_pickle(node: Node, survey: Surveyed, live: Value) -> tuple[Value, Callable[[], object] | None]:
    """Returns a new value, or else live with what fills it."""
    anchors = survey.anchors()
    value = _load(node["$pickle"], anchors)
    if "state" not in node:
        return value, None
    target = live if type(live) is value else value.__new__(value)
    fill = functools.partial(_set_state, target, _load(node["state"], anchors | {_ITSELF: target}))
    if target is live:
        return live, fill
    fill()
    return target, None


def _ordinary_state(value: Value) -> Value:
    """Returns None if pickle would do more than make an empty object and give it a state."""
    if name_of_code(value) is not None:
        return None
    reduced: Value = value.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
    if reduced[:2] != (getattr(copyreg, "__newobj__", None), (type(value),)) or len(reduced) < 3:
        return None
    state, has_items = reduced[2], any(items is not None for items in reduced[3:])
    return state if not has_items and (isinstance(state, dict) or hasattr(value, "__setstate__")) else None


def _set_state(value: Value, state: Value) -> None:
    if hasattr(value, "__setstate__"):
        value.__setstate__(state)
        return
    # What a __getstate__ has left out, such as a lock, stays.
    if getattr(type(value), "__getstate__", None) is getattr(object, "__getstate__", None):
        value.__dict__.clear()
    value.__dict__.update(state)


def _dump(value: Value, anchors: dict[int, str]) -> str:
    """The state's own objects stay out of it, or a load would hand back copies of them."""

    class Pickler(pickle.Pickler):
        def persistent_id(self, part: Value) -> str | None:
            return anchors.get(id(part))

    file = io.BytesIO()
    Pickler(file).dump(value)
    return encode_bytes(file.getvalue())


def _load(text: str, anchors: dict[str, Value]) -> Value:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, path: str) -> Value:
            if path not in anchors:
                raise Unsupported(f"pickled with a reference to {path}, which must be loaded with it")
            return anchors[path]

    return Unpickler(io.BytesIO(base64.b64decode(text))).load()
