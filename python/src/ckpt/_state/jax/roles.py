"""What a state's JAX arrays are for. No array says so itself, so the classes and names around it must."""

import re

from ..._arrays.lookup import derives_from
from ..._arrays.registry import is_immutable
from ..._arrays.view import Array
from ..bending.paths import prefixes_of
from ..object_kind import Surveyed
from ..values import Value

_NAMES_WEIGHTS = re.compile(r"(\w+_)?(params|weights|opt_state)")
_NAMES_STATISTICS = "batch_stats"


def sort_arrays(survey: Surveyed) -> tuple[dict[str, Array], list[str]]:
    """Returns the weights and optimizer state by path, and the paths of arrays known to be neither."""
    trained, others = {}, []
    for path, array in survey.arrays.items() if survey.has_immutable else ():
        if is_immutable(array):
            verdicts = (_is_trained(survey.containers.get(start), start) for start in prefixes_of(path))
            verdict = next((verdict for verdict in verdicts if verdict is not None), None)
            if verdict:
                trained[path] = array
            elif verdict is False:
                others.append(path)
    return trained, others


def _is_trained(holder: Value, path: str) -> bool | None:
    """Returns None if that is for the holder's own holder to say."""
    cls, name = type(holder), path.rpartition(".")[2]
    if derives_from(cls, "flax.nnx", "Variable"):
        return derives_from(cls, "flax.nnx", "Param") or derives_from(cls, "flax.nnx", "OptState")
    if name == _NAMES_STATISTICS:
        return False
    return True if cls.__module__.startswith("optax.") or _NAMES_WEIGHTS.fullmatch(name) else None
