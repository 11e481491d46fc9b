"""The nested state behind DCP's flat names. In a path, DCP spells each key of a dict as a string."""

import inspect
from collections.abc import Iterator, Mapping, MutableMapping

from .._state.values import Value

Path = tuple[str | int, ...]


def caller_variable(function: str, name: str) -> Value:
    """Returns a variable of the DCP function that is calling, or None.

    DCP shows a writer only the flat state, and a reader nothing until the plan is made.
    """
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        is_dcps = frame.f_globals.get("__name__", "").startswith("torch.distributed.checkpoint.")
        if is_dcps and frame.f_code.co_name == function:
            return frame.f_locals.get(name)
    return None


def _children(value: Value) -> Iterator[tuple[Value, Value]]:
    return iter(
        value.items() if isinstance(value, Mapping) else enumerate(value) if type(value) is list else ()
    )


def integer_keys(
    state: Value, name: str = "", depths: tuple[int, ...] = (), depth: int = 0
) -> dict[str, list[int]]:
    """Returns, by flat name, the places in its path where a dict's key is an integer."""
    found = {name: list(depths)} if depths else {}
    for key, child in _children(state):
        is_integer = type(key) is int and isinstance(state, Mapping)
        if isinstance(state, Mapping) or isinstance(child, Mapping | list) or hasattr(child, "shape"):
            found |= integer_keys(
                child, f"{name}.{key}" if depth else str(key), depths + (depth,) * is_integer, depth + 1
            )
    return found


def empty_dicts(state: Value, path: Path = ()) -> Iterator[Path]:
    """Yields the paths of those that DCP's flat state has no trace of."""
    if path and isinstance(state, Mapping) and not state:
        yield path
    for key, child in _children(state):
        if isinstance(child, Mapping | list):
            yield from empty_dicts(child, (*path, key if type(state) is list else str(key)))


class Tree:
    """Finds and changes the items of a nested state by DCP's paths."""

    def __init__(self, state: Value) -> None:
        self._state = state
        # By id: a dict, so that its id is not reused, and the keys that are not strings, as spelled.
        self._spelled: dict[int, tuple[Value, dict[str, Value]]] = {}

    def _key(self, container: Value, step: str | int) -> Value:
        """Returns the key that step stands for in container, or raises LookupError."""
        if type(container) is list and type(step) is int and step < len(container):
            return step
        if not isinstance(container, Mapping) or type(step) is int:
            raise LookupError(step)
        if step in container:
            return step
        if id(container) not in self._spelled:
            self._spelled[id(container)] = (
                container,
                {str(key): key for key in container if type(key) is not str},
            )
        return self._spelled[id(container)][1][str(step)]

    def follow(self, path: Path) -> list[Value]:
        """Returns the state, and the items along the path as far as they exist."""
        found = [self._state]
        for step in path:
            try:
                found.append(found[-1][self._key(found[-1], step)])
            except LookupError:
                break
        return found

    def put(self, path: Path, value: Value, integers: list[int]) -> None:
        """Makes the containers that are missing. integers are the places at which a new key is one."""
        container = self._state
        for depth, step in enumerate(path):
            try:
                key = self._key(container, step)
            except LookupError:
                key = int(step) if depth in integers else step
                if type(container) is list:
                    container.extend([None] * (int(step) + 1 - len(container)))
                else:
                    container.setdefault(key, None)
            if depth == len(path) - 1:
                container[key] = value
            elif type(path[depth + 1]) is int and type(container[key]) is not list:
                container[key] = []
            elif type(path[depth + 1]) is str and not isinstance(container[key], MutableMapping):
                container[key] = {}
            container = container[key]

    def remove(self, path: Path) -> None:
        """From a list, it removes the later items too."""
        found = self.follow(path)
        if len(found) > len(path):
            container, key = found[-2], self._key(found[-2], path[-1])
            del container[slice(key, None) if type(container) is list else key]
