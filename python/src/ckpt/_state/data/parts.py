"""What a loader is made of: its samplers, datasets and inner loaders."""

import contextlib
import numbers
import sys
import types
from collections.abc import Iterator, Mapping

from ..._arrays.lookup import derives_from
from ..._arrays.registry import is_array
from ..values import Value, child_path

# The attributes through which loaders, samplers and datasets usually hold each other.
_LINKS = ("batch_sampler", "sampler", "dataset", "datasets")
# A dataset may hold millions of objects, and a search for its parts must not visit them.
_MAX_DEPTH, _MAX_ITEMS, _MAX_PARTS = 6, 256, 4096
_MAX_CALLS = 3  # from a method to the function that draws
_OPAQUE = (type, types.ModuleType, types.FunctionType, types.MethodType, str, bytes, int, float, type(None))


def is_torch(value: Value, name: str) -> bool:
    return derives_from(type(value), "torch.utils.data", name)


def is_torchdata(value: Value) -> bool:
    return derives_from(type(value), "torchdata.stateful_dataloader", "StatefulDataLoader")


def is_stateful(value: Value) -> bool:
    has_methods = hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
    return has_methods and getattr(value, "use_stateful_dataloader", True) is not False  # Accelerate's flag


def is_from_pytorch(value: Value) -> bool:
    return type(value).__module__.startswith(("torch.", "torchdata."))


def is_pipe(dataset: Value) -> bool:
    """PyTorch seeds and shards a DataPipe by its type, so nothing can stand in for one."""
    return is_torch(dataset, "IterDataPipe") or is_torch(dataset, "MapDataPipe")


def inherits(value: Value, method: str, *bases: tuple[str, str]) -> bool:
    """Reports whether value's method is that of one of the bases, each a module and a class in it."""
    classes = (getattr(sys.modules.get(module), name, None) for module, name in bases)
    own = getattr(type(value), method, None)
    return any(cls and isinstance(value, cls) and own is getattr(cls, method, None) for cls in classes)


def is_unchanged_loader(value: Value) -> bool:
    """Reports whether value reads its data just as PyTorch's or torchdata's loader does."""
    bases = ("torch.utils.data", "DataLoader"), ("torchdata.stateful_dataloader", "StatefulDataLoader")
    return all(inherits(value, method, *bases) for method in ("__iter__", "_get_iterator", "state_dict"))


def index_sampler(loader: Value) -> Value:
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def is_batch_sampler(sampler: Value) -> bool:
    """Reports whether it only cuts the indices of its own sampler into batches."""
    bases = ("torch.utils.data", "BatchSampler"), ("torchdata.stateful_dataloader.sampler", "BatchSampler")
    return inherits(sampler, "__iter__", *bases) and not is_stateful(sampler)


def length_of(value: Value) -> int | None:
    try:
        return len(value)
    except (TypeError, NotImplementedError):
        return None


def reachable(root: Value) -> dict[str, Value]:
    """Returns root and the objects near it by path, nearest first."""
    found, seen, level = {"": root}, {id(root)}, [("", root)]
    for _ in range(_MAX_DEPTH):
        nearer, level = level, []
        for path, value in nearer:
            for key, child in _children(value):
                if id(child) not in seen and len(seen) < _MAX_PARTS:
                    seen.add(id(child))
                    level.append((child_path(path, key), child))
        found.update(level)
    return found


def _children(value: Value) -> Iterator[tuple[Value, Value]]:
    items: Value
    if type(value) in (list, tuple):
        items = enumerate(value) if len(value) <= _MAX_ITEMS else ()
    elif isinstance(value, dict):
        items = value.items() if len(value) <= _MAX_ITEMS else ()
    else:
        items = getattr(value, "__dict__", {}).items()
    for key, child in list(items):
        is_running = key in ("_iterator", "_get_iterator") or type(child).__name__.endswith("DataLoaderIter")
        if isinstance(key, str | int) and not (isinstance(child, _OPAQUE) or is_running or is_array(child)):
            yield key, child


def named_in_code(parts: Mapping[str, Value]) -> dict[str, Value]:
    """Returns the global and enclosed variables that the parts' methods and functions use, by a path."""
    found: dict[str, Value] = {}
    seen = {id(part) for part in parts.values()}
    level = [(path, code) for path, part in parts.items() for code in _code_of(part, seen)]
    for _ in range(_MAX_CALLS):
        callers, level = level, []
        for path, name, value in ((path, *named) for path, code in callers for named in _variables_of(code)):
            if id(value) not in seen and len(seen) < 2 * _MAX_PARTS:
                seen.add(id(value))
                found[f"{path}:{name}"] = value
                level += [(f"{path}:{name}", value)] if isinstance(value, types.FunctionType) else []
    return found


def _code_of(part: Value, seen: set[int]) -> Iterator[Value]:
    if isinstance(part, types.GeneratorType):
        yield part
    classes = [cls for cls in type(part).__mro__ if id(cls) not in seen and not _is_library(cls)]
    seen.update(map(id, classes))
    held = part if type(part) in (list, tuple) and len(part) <= _MAX_ITEMS else ()
    mappings = [part if type(part) is dict else getattr(part, "__dict__", {}), *map(vars, classes)]
    for value in (*held, *(item for each in mappings if len(each) <= _MAX_ITEMS for item in each.values())):
        if isinstance(value, types.FunctionType) and not _is_library(value):
            yield value


def _is_library(code: Value) -> bool:
    return str(code.__module__).partition(".")[0] in (
        "builtins",
        "typing",
        "abc",
        "random",
        "torch",
        "torchdata",
    )


def _variables_of(function: Value) -> Iterator[tuple[str, Value]]:
    if isinstance(function, types.GeneratorType):
        code, variables = function.gi_code, function.gi_frame.f_globals if function.gi_frame else {}
    else:
        code, variables = function.__code__, function.__globals__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # it has no value yet
                yield name, cell.cell_contents
    for inner in (code, *(const for const in code.co_consts if isinstance(const, types.CodeType))):
        yield from ((name, variables[name]) for name in inner.co_names if name in variables)


def chain_of(root: Value) -> dict[str, Value]:
    """Returns root, the loaders within it, and their samplers and datasets, by path and outermost first."""
    chain: dict[str, Value] = {}
    links = set()
    for path, part in reachable(root).items():
        parent, _, name = path.rpartition(".")
        is_linked = parent in links or (parent in chain and name in _LINKS)
        if is_linked and name == "datasets":
            links.add(path)
        elif not path or is_linked or is_torch(part, "DataLoader") or is_torch(part, "Sampler"):
            chain[path] = part
    return chain


def set_epoch(root: Value, epoch: int) -> None:
    """The outermost part comes last, since it may pass on another number."""
    for part in reversed(chain_of(root).values()):
        if callable(getattr(part, "set_epoch", None)):
            part.set_epoch(epoch)


def epochs_of(root: Value, *, only_copied: bool = False) -> dict[str, int]:
    """Returns what set_epoch was last given, for the parts that show it. Accelerate says iteration.

    only_copied leaves out those that may keep it in memory which workers share.
    """
    epochs: dict[str, int] = {}
    for path, part in chain_of(root).items():
        if callable(getattr(part, "set_epoch", None)):
            names = "epoch", "_epoch", "iteration"
            shown = [vars(part).get(name) if only_copied else getattr(part, name, None) for name in names]
            epoch = next((value for value in shown if isinstance(value, numbers.Integral)), None)
            epochs |= {} if epoch is None else {path: int(epoch) + _is_at_last_batch(part)}
    return epochs


def _is_at_last_batch(part: Value) -> bool:
    """Accelerate's state is then that of the next epoch, and its count is not."""
    gradients = getattr(part, "gradient_state", None)
    return bool(gradients and gradients.active_dataloader is part and part.end_of_dataloader)


def set_epochs(root: Value, epochs: Mapping[str, int]) -> None:
    """The innermost part comes last, since each is to get its own number."""
    for path, part in chain_of(root).items():
        if path in epochs and epochs_of(part).get("", epochs[path]) != epochs[path]:
            part.set_epoch(epochs[path])
