"""Finds a stored class among those that the program has defined. A checkpoint can make it import nothing."""

import functools
import sys
from collections.abc import Callable

from .._arrays.view import Unsupported


def name_of(cls: type) -> list[str]:
    # A process that multiprocessing has spawned knows the script under another name.
    return [cls.__module__.replace("__mp_main__", "__main__"), cls.__qualname__]


def find_class(name: list[str], is_allowed: Callable[[type], bool]) -> type:
    module, qualified = name
    found = getattr(sys.modules.get(module), "__dict__", {}).get(qualified)
    if not (isinstance(found, type) and name_of(found) == name):
        found = _search(module, qualified, len(object.__subclasses__()) + len(tuple.__subclasses__()))
    if found is None or not is_allowed(found):
        raise Unsupported(f"a {module}.{qualified}, which this program has not defined or imported")
    return found


@functools.lru_cache(maxsize=16)
def _search(module: str, qualified: str, _class_count: int) -> type | None:
    """Returns the last that was defined. The count makes it look again once there are new classes."""
    found, queue = None, [object]
    seen: set[int] = set()
    for cls in queue:
        if cls.__qualname__ == qualified and name_of(cls)[0] == module:
            found = cls
        new = [sub for sub in type.__subclasses__(cls) if id(sub) not in seen]
        seen.update(map(id, new))
        queue += new
    return found
