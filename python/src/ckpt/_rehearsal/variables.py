"""The trainer's own variables. What it has left out of its state is among them."""

import collections
import contextlib
import inspect
import itertools
import math
import random
import sys
import sysconfig
import threading
import types
from collections.abc import Iterator
from pathlib import Path

from .._arrays.lookup import derives_from
from .._arrays.registry import is_array
from .._state import generators
from .._state.attributes import is_stateful
from .._state.data.batches import Batches
from .._state.jax import variables
from .._state.jax.nodes import NodeKind
from .._state.registry import object_kind
from .._state.values import Value
from . import items
from .items import Item, Items

_DEEPEST = 4
_LONGEST = 1000  # a longer container is data, and counts only by its length
_MOST = 20_000
_LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    str(Path(__file__).parents[1]),
    "<frozen",
)


def of_trainer() -> Items:
    """Looks at the frames of the main thread that run the trainer's own code, and their globals."""
    found: Items = {}
    queue = collections.deque((name, value, _DEEPEST, False) for name, value in _scopes())
    seen: set[int] = set()
    while queue and len(found) < _MOST:
        path, value, depth, in_module = queue.popleft()
        if path in found:
            continue
        with contextlib.suppress(Exception):  # what cannot be looked at gives no hint
            if item := _describe(value, in_module):
                found[path] = item
            if depth and id(value) not in seen:
                seen.add(id(value))
                in_module = in_module or _is(value, "torch.nn", "Module")
                queue += [(f"{path}.{key}", part, depth - 1, in_module) for key, part in _parts(value)]
    return found


def _scopes() -> Iterator[tuple[str, Value]]:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame:
        if _is_trainers(frame.f_code.co_filename):
            scope = frame.f_globals | dict(frame.f_locals)
            yield from ((name, value) for name, value in scope.items() if not name.startswith(("__", ".")))
        frame = frame.f_back


def _is_trainers(file: str) -> bool:
    return not file.startswith(_LIBRARIES) and "-packages" not in file


def _is(value: Value, module: str, name: str) -> bool:
    return derives_from(type(value), module, name)


def _describe(value: Value, in_module: bool) -> Item | None:
    def item(sort: str, contents: Value) -> Item:
        return Item(sort=sort, digest=items.of_value(contents), type=type(value).__name__)

    if isinstance(value, bool | int):
        return item("counter", value)
    if isinstance(value, float) or _is(value, "numpy", "number"):
        return item("number", value)
    if variables.KIND.owns(type(value)):
        return _describe(variables.KIND.items(value)[""], in_module)
    if is_array(value):  # in a module it may be a cache
        return item("number" if in_module or value.ndim == 0 or value.shape == (1,) else "tensor", value)
    if isinstance(value, list | collections.deque | set):
        # One that holds arrays is data, such as a replay buffer. Others may be only for a log.
        is_data = any(map(_holds_array, itertools.islice(value, 1)))
        return item("tensor" if is_data else "number", f"{len(value)} items")
    if isinstance(value, Batches):
        state = value.state_dict()
        return item("object", (state["epoch"], state["batches"]))
    if generators.KIND.owns(type(value)) and not isinstance(value, random.SystemRandom):
        return item("generator", generators.KIND.get_state(value))
    if _is(value, "torch.utils.data", "DataLoader"):
        return item("loader", None)
    # These two are not asked for their state_dict, which may be collective.
    if _is(value, "torch.nn", "Module"):
        return None if in_module else item("object", [*value.parameters(), *value.buffers()])
    if _is(value, "torch.optim", "Optimizer"):
        return item("object", sorted(map(items.of_value, value.state.values())))
    if is_stateful(type(value)) and not hasattr(value, "__iter__") and not hasattr(value, "__next__"):
        state = value.state_dict()
        return item("object", {key: part for key, part in state.items() if not str(key).startswith("_")})
    return None


def _holds_array(value: Value) -> bool:
    parts = (
        value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
    )
    return any(is_array(part) and math.prod(part.shape) > 1 for part in parts)


def _parts(value: Value) -> list[tuple[Value, Value]]:
    if isinstance(value, dict | list | tuple | collections.deque):
        pairs = value.items() if isinstance(value, dict) else enumerate(value)
        return (
            [(key, part) for key, part in pairs if isinstance(key, str | int)]
            if len(value) <= _LONGEST
            else []
        )
    if _is(value, "torch.nn", "Module"):
        # Its tensors are described as a whole. What is left is what its own code has added.
        own = [(name, part) for name, part in value.named_modules() if _is_of_trainers_class(part)]
        return [(f"{name}.{key}".lstrip("."), item) for name, part in own for key, item in _public(part)]
    if isinstance(kind := object_kind(type(value)), NodeKind):
        return [] if kind is variables.KIND else list(kind.items(value).items())
    if isinstance(value, types.SimpleNamespace):
        return list(vars(value).items())
    if _is_of_trainers_class(value) and not _is(value, "torch.utils.data", "Dataset"):
        return list(getattr(value, "__dict__", {}).items())
    return []


def _public(module: Value) -> list[tuple[str, Value]]:
    return [
        (key, item) for key, item in vars(module).items() if not key.startswith("_") and key != "training"
    ]


def _is_of_trainers_class(value: Value) -> bool:
    name = type(value).__module__
    file = getattr(sys.modules.get(name), "__file__", None)
    return not inspect.isclass(value) and (name == "__main__" or (file is not None and _is_trainers(file)))
