"""What training has changed about a state, beside its values.

A restarted script builds the state as it first did. Where a checkpoint differs from that, either
training made the difference, and a load repeats it, or the script has been edited. Only a record
of the first kind can tell the two apart.
"""

from typing import Any, Literal

Aspect = Literal[
    "form",  # the shape and type of an array in a container, or that there is an object
    "class",  # of an object, or of a module's layer
    "kept",  # an array that was replaced in its container, and that the script still uses
    "keys",  # of a container
    "late_key",  # a top-level key that the state lacked, or with False has lost
    "parameter",  # the shape and type of one in a module
    "buffer",
    "trainable",  # requires_grad
    "training",  # a module's mode
    "groups",  # which parameters an optimizer has
    "static",  # a plain attribute of a pytree, which is none of its leaves
    "placement",  # how a JAX array is spread over devices
]
Facts = dict[Aspect, dict[str, object]]  # by path
# The paths that have changed. A flag, a class or an attribute comes with its value, a placement
# with its first value, and all else with whether it is new.
Changes = dict[Aspect, dict[str, Any]]

FLAGS: tuple[Aspect, ...] = ("trainable", "training")
_MISSING = object()


def compare(start: Facts, now: Facts, *, going_back: bool) -> Changes:
    """going_back gives the flags their values at the start, and counts the new items of containers too."""
    changes: Changes = {}
    for aspect in start.keys() | now.keys():
        before, after = start.get(aspect, {}), now.get(aspect, {})
        if before == after:
            continue
        if aspect in (*FLAGS, "class", "static", "placement"):
            values = before if going_back or aspect == "placement" else after
            changes[aspect] = {
                path: values[path] for path in after if before.get(path, after[path]) != after[path]
            }
            if aspect == "static" and not going_back:  # also those that an old pytree has gained
                old = start.get("keys", {}).keys() | {path.rpartition(".")[0] for path in before}
                changes[aspect] |= {
                    path: after[path]
                    for path in after.keys() - before.keys()
                    if path.rpartition(".")[0] in old
                }
        else:
            counts_new = going_back or aspect in ("parameter", "buffer")
            paths = before | after if counts_new else before
            changes[aspect] = {
                path: path not in before
                for path in paths
                if before.get(path, _MISSING) != after.get(path, _MISSING)
            }
    return {aspect: changes[aspect] for aspect in sorted(changes) if changes[aspect]}
