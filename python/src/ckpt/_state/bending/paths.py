"""The paths of a stored state, and where a rename sends each."""

import itertools
from collections.abc import Iterator, Mapping

from ..._errors import IncompatibleError, UsageError
from ..._types import Rename
from ..values import SCALARS, Node, Value, child_path, children_of, class_of, is_mapping, tag_of


def branches_of(node: Node) -> dict[Value, Node] | None:
    """Returns the children that have paths of their own. A list of plain numbers is one value."""
    children = children_of(node) or {}
    if is_mapping(node) or tag_of(node) == "$record":
        return children or None
    return children if class_of(node) and not SCALARS.issuperset(map(type, children.values())) else None


def leaves_of(document: Node) -> Iterator[tuple[str, Node]]:
    """An optimizer is a leaf, since the paths within it follow those of its parameters."""
    optimizers = optimizer_paths(document)

    def walk(node: Node, path: str) -> Iterator[tuple[str, Node]]:
        children = None if path in optimizers else branches_of(node)
        if children is None:
            yield path, node
        for key, child in (children or {}).items():
            yield from walk(child, child_path(path, key))

    for key, node in (children_of(document["state"]) or {}).items():
        yield from walk(node, str(key))


def optimizer_paths(document: Node) -> set[str]:
    """Leaves out the objects that only hold one."""
    described = document.get("optimizers", {}).items()
    return {path for path, facts in described if "class" in facts or "" in facts.get("groups", ())}


def prefixes_of(path: str) -> Iterator[str]:
    """Yields path, and then ever shorter starts of it that end before a dot."""
    while path:
        yield path
        path = path.rpartition(".")[0]


class Moves:
    """Where a rename sends the paths of one document. None stands for a path that is left out."""

    def __init__(self, rename: Rename, document: Node) -> None:
        self._rules = rules_of(rename)
        self._rename = rename
        # The paths that each rule has applied to. A function is one rule, called None.
        self.by_rule: dict[str | None, list[str]] = {}
        self.leaves = {path: self._apply(path) for path, _ in leaves_of(document)}
        self._check_distinct()
        # What becomes of each start of a path. There are several answers if its leaves part ways.
        self._starts: dict[str, set[str | None]] = {}
        for old, new in self.leaves.items():
            for start in itertools.islice(prefixes_of(old), 1, None):
                answers, end = self._starts.setdefault(start, set()), old[len(start) :]
                if new is None or f".{new}".endswith(end):
                    answers.add(new and new[: -len(end)])
                else:
                    answers.update((start, None))

    def _apply(self, path: str) -> str | None:
        new: object = path
        if callable(self._rename):
            new = self._rename(path)
            if new != path:
                self.by_rule.setdefault(None, []).append(path)
        elif (rule := next((r for r in (*prefixes_of(path), "") if r in self._rules), None)) is not None:
            self.by_rule.setdefault(rule, []).append(path)
            target, rest = self._rules[rule], path[len(rule) :].removeprefix(".")
            new = None if target is None else ".".join(filter(None, (target, rest)))
        if new is None or (isinstance(new, str) and (new or new == path)):
            return new
        raise UsageError(f"rename must give a path or None, and gives {new!r} for {path}")

    def _check_distinct(self) -> None:
        sources: dict[str | None, str] = {}
        for old, new in self.leaves.items():
            if new is not None and sources.setdefault(new, old) != old:
                raise IncompatibleError(
                    f"rename gives both {sources[new]} and {old} the path {new}; "
                    "rename one of them to None to leave it out"
                )

    def is_split(self, path: str) -> bool:
        """Reports whether what lies below path does not stay together."""
        return path not in self.leaves and len(self._starts.get(path, ())) > 1

    def of(self, path: str) -> str | None:
        """Takes any path, also that of a layer, or one within an optimizer."""
        for start in prefixes_of(path):
            if self.is_split(start):
                break
            if start in self.leaves or start in self._starts:
                new = self.leaves[start] if start in self.leaves else next(iter(self._starts[start]))
                return None if new is None else (new + path[len(start) :]).removeprefix(".")
        return path


def rules_of(rename: Rename) -> dict[str, str | None]:
    """A path's start may be written with its dot."""
    if callable(rename) or not isinstance(rename, Mapping):
        return {}
    return {old.removesuffix("."): new and new.removesuffix(".") for old, new in rename.items()}
