"""What an optimizer keeps for one parameter, where the load casts or resizes that parameter.

New elements get what they would hold had they always been there, and never had a gradient. The step
count is the whole tensor's, and stays: the old elements' bias correction depends on it.
"""

from collections.abc import Callable

from ..._arrays.registry import can_be_weight, view
from ..._arrays.torch import is_lazy, name_of
from ..._arrays.view import STORED_NAMES, Array, Shape
from ..._arrays.windows import is_float, is_grown
from ..._engine.load import Stored
from ..object_kind import Filling
from ..values import Node, Value, child_path, children_of, class_of, decode_container, items_of

# Sums and averages of gradients, or of their squares, as PyTorch's optimizers and most others name them.
_FROM_ZERO = (
    *("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_inf", "momentum_buffer", "square_avg", "grad_avg"),
    *("acc_delta", "prev", "variance", "grad"),
)
# Adafactor's, in PyTorch and in Transformers, with the shape that a parameter's gives each.
_FACTORS: dict[str, Callable[[Shape], Shape]] = {
    "row_var": lambda shape: (*shape[:-1], 1),
    "col_var": lambda shape: (*shape[:-2], 1, *shape[-1:]),
    "exp_avg_sq_row": lambda shape: shape[:-1],
    "exp_avg_sq_col": lambda shape: (*shape[:-2], *shape[-1:]),
}
# Adagrad's and Rprop's start from a setting of their group.
_FROM_SETTING = {"sum": "initial_accumulator_value", "step_size": "lr"}
_AVERAGED_WEIGHT = "ax"  # ASGD's


class Follower:
    """Makes the values that belong to one parameter. name is the one that it has in the checkpoint."""

    def __init__(self, walk: Filling, parameter: Array, name: Value, group: Value = None) -> None:
        self._walk, self._parameter, self._group = walk, parameter, group or {}
        self._name = walk.survey.path_of(parameter) or name

    def make(self, node: Node, path: str, live: Value = None, *, reuse: bool = False) -> Value:
        """Returns None, and has reported that, if the values cannot follow."""
        walk, parameter = self._walk, self._parameter
        was = self._as_it_was(node)
        if was is None:
            return walk.make(node, path, live, parameter, reuse=reuse)
        unknown = next(iter(self._unknown(node, path, was)), None)
        if unknown is None:
            return self._make(node, path, live, was)
        if walk.bend.strict:
            walk.plan.misfit(
                unknown, "belongs to a resized or cast parameter, and cannot follow it", "strict"
            )
        else:
            walk.plan.missing.append(path)
            walk.plan.unexpected.append(path)
        return None

    def _as_it_was(self, node: Node) -> Stored | None:
        """Returns the stored parameter's type and shape, if the load changes either."""
        walk, parameter = self._walk, self._parameter
        if not walk.bend.changes_tensors or not can_be_weight(parameter) or is_lazy(parameter):
            return None
        moments = (
            walk.stored(child) for key, child in (children_of(node) or {}).items() if key in _FROM_ZERO
        )
        was = walk.stored_at(str(self._name)) or next(filter(None, moments), None)
        return was if was and walk.bend.converts(was, view(parameter).form) else None

    def _shape_of(self, key: str, stored: Stored, was: Stored) -> Shape | None:
        """Returns None if nothing tells."""
        shape = tuple(self._parameter.shape)
        if key in _FACTORS and stored.shape == _FACTORS[key](was.shape):
            return _FACTORS[key](shape)
        if shape == was.shape or (stored.shape in ((), (1,)) and not _is_known(key)):
            return stored.shape
        return (
            shape
            if stored.shape == was.shape and (_is_known(key) or not is_grown(shape, was.shape))
            else None
        )

    def _type_of(self, key: str, stored: Stored, was: Stored) -> str:
        """What was kept in a type of its own, as float32 moments of bfloat16 weights are, stays in that."""
        if key == "grad" and (demanded := getattr(self._parameter, "grad_dtype", self._parameter.dtype)):
            return STORED_NAMES[name_of(demanded)]
        follows = is_float(stored.dtype) and stored.dtype == was.dtype
        return view(self._parameter).form.dtype if follows else stored.dtype

    def _unknown(self, node: Node, path: str, was: Stored) -> list[str]:
        if stored := self._walk.stored(node):
            return [path] if self._shape_of(_last_key(path), stored, was) is None else []
        if not class_of(node):  # such as a sparse or a quantized tensor
            return [path] if children_of(node) else []
        children = (children_of(node) or {}).items()
        return [
            found for key, child in children for found in self._unknown(child, child_path(path, key), was)
        ]

    def _make(self, node: Node, path: str, live: Value, was: Stored) -> Value:
        walk, parameter, key = self._walk, self._parameter, _last_key(path)
        if class_of(node):
            likes = dict(items_of(live) or ())
            children = (children_of(node) or {}).items()
            return decode_container(
                node, {k: self._make(child, child_path(path, k), likes.get(k), was) for k, child in children}
            )
        stored = walk.stored(node)
        if stored is None or "dtype" in node or not (stored.shape or _is_known(key)):
            return walk.make(node, path, live, parameter)  # such as a step count
        wanted = Stored(self._type_of(key, stored, was), self._shape_of(key, stored, was) or ())
        if key == _AVERAGED_WEIGHT:
            return walk.make_bent(node, path, wanted, parameter, parameter)
        return walk.make_bent(node, path, wanted, parameter, self._group.get(_FROM_SETTING.get(key), 0))


def _is_known(key: str) -> bool:
    return key in _FROM_ZERO or key in _FACTORS or key in _FROM_SETTING or key == _AVERAGED_WEIGHT


def _last_key(path: str) -> str:
    return path.rpartition(".")[2]
