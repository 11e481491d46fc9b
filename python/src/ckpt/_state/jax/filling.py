"""The turns that the walk of a load takes for JAX's values."""

from ..._arrays.immutable import ImmutableKind
from ..._arrays.registry import array_kind, is_array, is_immutable, kind_of_tag
from ..._arrays.view import Unsupported
from ..drafts import Drafts, maker_of
from ..object_kind import Filling, Replacement
from ..registry import is_functional, object_kind
from ..replicated import Replicated
from ..values import SCALARS, Node, Value, tag_of
from .nodes import CLASS, example_for


def fill_copy(walk: Filling, value: Value, node: Node, path: str) -> Replacement | None:
    """Functional code may have put one container in two places, or have kept it as it first was.

    Returns None for all values but such a container.
    """
    kind = object_kind(type(value)) if walk.survey.has_immutable else None
    if not (kind and kind.is_container) or isinstance(value, Replicated) or not is_functional(value):
        return None
    if not walk.has_changed("kept", path) and walk.plan.claim(value, node):
        return None
    copy = kind.copy(value)
    return kind.fill(walk, copy, node, path) or (lambda: copy)


def fill_array(walk: Filling, drafts: Drafts, value: Value, node: Node, path: str) -> Replacement | None:
    """Returns None unless an array is to be made. A step under jit turns a plain number into one."""
    library = array_kind(type(value))
    if isinstance(library, ImmutableKind):
        if kind_of_tag(tag_of(node)):
            return drafts.fill(walk, library, value, node, path)
        if type(node) in (int, float, bool) and not value.shape:
            return lambda: node
    elif type(value) in SCALARS and (maker := maker_of(node, None)) and CLASS not in node:
        return drafts.fill(walk, maker, None, node, path)
    return None


def make_array(walk: Filling, drafts: Drafts, node: Node, path: str, like: Value) -> Replacement | None:
    """Returns None if the array is to be of a library that fills in place."""
    if like is None and is_immutable(walk.survey.arrays.get(path)):
        like = walk.survey.arrays[path]
    maker = maker_of(node, like)
    if maker is None:
        return None
    array = drafts.make(walk, maker, like if is_array(like) else None, node, path)
    return lambda: array


def make_pytree(
    walk: Filling, node: Node, path: str, like: Value, *, is_for_trainer: bool
) -> Replacement | None:
    """Returns None if node is no pytree's, or is to be given as plain values."""
    if CLASS not in node:
        return None
    if type(like).__qualname__ != node[CLASS]:
        like = example_for(walk, node, path)
    if like is not None and (kind := object_kind(type(like))):
        new = kind.make(walk, node, path, like, None)
        return lambda: new
    if is_for_trainer and walk.survey.has_immutable:
        raise Unsupported(
            f"a {node[CLASS]} in the checkpoint, and a load cannot make one; put one there before the load"
        )
    return None
