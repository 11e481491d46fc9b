"""Gives the parameters in DCP's optimizer states their paths, as Saver.save names them.

DCP names a parameter as its module does, and does not say which module that is.
"""

from collections.abc import Callable, Container, Iterator, Sequence

from ..._arrays.registry import kind_of_tag
from ..._engine.load import Stored
from .. import families
from ..object_kind import Surveyed
from ..values import Node, Value, child_path, tag_of
from ..wrappers import plain_name

_GROUPS, _STATE = "param_groups", "state"


class Branch(dict[Value, Value]):
    """A dict or a list of DCP's nested state, while it is being put together. Its leaves are nodes."""

    is_list = False

    def put(self, path: Sequence[str | int], integers: Container[int], leaf: Value) -> None:
        """integers are the places in the path where a dict's key is one."""
        branch: Value = self
        for depth, step in enumerate(path):
            key = int(step) if depth in integers else step
            branch.is_list = type(step) is int
            branch = branch.setdefault(key, leaf if depth == len(path) - 1 else Branch())

    def walk(self, path: str = "") -> Iterator[tuple[str, "Branch"]]:
        yield path, self
        for key, child in self.items():
            if isinstance(child, Branch):
                yield from child.walk(child_path(path, key))


def name_parameters(tree: Branch, survey: Surveyed, stored: Callable[[str], Stored]) -> Node:
    """Changes the tree, and returns the document's description of its optimizers."""
    branches, described = dict(tree.walk()), {}
    for path, branch in branches.items():
        live = survey.objects.get(path)
        if _is_taken_as_it_is(path, survey):
            continue
        if any(str(key).startswith(f"{_GROUPS}.") for key in branch):
            _unflatten(branch, _live_groups(live, survey))
        groups = _groups_of(branch)
        keys = [key for group in groups for key in group["params"]]
        if not groups:
            continue
        entries = branch.setdefault(_STATE, Branch())
        if all(type(key) is int for key in keys):
            branch[_STATE] = Branch({int(key): entry for key, entry in entries.items()})
        elif found := _find_parameters(keys, branches, _live_groups(live, survey)):
            branch[_STATE] = Branch({found[key][0] if key in found else key: entries[key] for key in entries})
            for group in groups:
                group["params"] = [found[key][0] for key in group["params"]]
            described[path] = {
                "groups": {"": [group["params"] for group in groups]},
                "shapes": {name: _shape(node, stored) for name, node in found.values()},
            }
    return described


def _is_taken_as_it_is(path: str, survey: Surveyed) -> bool:
    """A dict from get_state_dict, or an object that calls set_state_dict, needs DCP's own names."""
    steps = path.split(".")
    holders = (survey.objects.get(".".join(steps[:n])) for n in range(1, len(steps) + 1))
    return path in survey.containers or any(x is not None and not families.is_optimizer(x) for x in holders)


def _groups_of(branch: Branch) -> list[Branch]:
    groups = branch.get(_GROUPS)
    if not (isinstance(groups, Branch) and groups.is_list):
        return []
    is_usual = all(isinstance(g, Branch) and type(g.get("params")) is list for g in groups.values())
    return [groups[index] for index in sorted(groups)] if is_usual else []


def _live_groups(optimizer: Value, survey: Surveyed) -> dict[str, int]:
    """Returns the number of each parameter's group, under each of the parameter's paths."""
    groups = optimizer.param_groups if families.is_optimizer(optimizer) else ()
    numbers = {id(parameter): i for i, group in enumerate(groups) for parameter in group["params"]}
    return {path: numbers[id(array)] for path, array in survey.arrays.items() if id(array) in numbers}


def _find_parameters(
    keys: list[Value], branches: dict[str, Branch], live: Container[str]
) -> dict[Value, tuple[str, Node]] | None:
    """Returns the path and the node of each.

    Of a model and its average, the live optimizer picks one. Without that, the one called model is taken.
    """
    options = []
    for path, branch in sorted(branches.items(), key=lambda item: not item[0].endswith("model")):
        if all(kind_of_tag(tag_of(branch.get(key))) for key in keys):
            options.append({key: (child_path(path, plain_name(key)), branch[key]) for key in keys})
    return max(options, key=lambda found: sum(name in live for name, _ in found.values()), default=None)


def _shape(node: Node, stored: Callable[[str], Stored]) -> list[int]:
    shape = stored(node[tag_of(node)]).shape
    return list(shape[:-1] if "dtype" in node else shape)


def _unflatten(branch: Branch, live_groups: dict[str, int]) -> None:
    """Undoes flatten_optimizer_state_dict, which repeats a group's settings for each of its parameters."""
    settings: dict[str, Branch] = {}
    entries, groups = Branch(), Branch()
    for key in [key for key in branch if str(key).startswith(f"{_GROUPS}.")]:
        name, _, setting = key.removeprefix(f"{_GROUPS}.").rpartition(".")
        settings.setdefault(name, Branch())[setting] = branch.pop(key)
    for key in [key for key in branch if str(key).startswith(f"{_STATE}.")]:
        name, inner = key.removeprefix(f"{_STATE}."), list[str]()
        while name and name not in settings:
            name, _, last = name.rpartition(".")
            inner.insert(0, last)
        entries.put([name, *inner], (), branch.pop(key))

    # The module's path is what the live parameters' paths have before DCP's names.
    first = plain_name(next(iter(settings)))
    prefixes = [path.removesuffix(first) for path in live_groups if f".{path}".endswith(f".{first}")]
    prefix = min(prefixes, key=len, default="")
    by_likeness: dict[object, Branch] = {}
    for name, own in settings.items():
        plain = {key: node for key, node in own.items() if not kind_of_tag(tag_of(node))}
        likeness = live_groups.get(prefix + plain_name(name)), repr(plain)
        by_likeness.setdefault(likeness, Branch(own, params=[]))["params"].append(name)
    groups.update(enumerate(by_likeness.values()))
    groups.is_list = True
    branch.update({_STATE: entries, _GROUPS: groups})
