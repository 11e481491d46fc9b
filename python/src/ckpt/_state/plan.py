"""The changes that a load will make to a state."""

import collections
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from .._arrays.blocks import Blocks
from .._arrays.view import Array, View
from .bending.options import Option
from .values import GAP, Node, Value, child_path


@dataclass
class Call:
    """Hands an object its stored state. It may fail, so it comes with what undoes it."""

    path: str
    load: Callable[[Value], object]
    state: Value
    remember: Callable[[], Value]
    # Takes what remember has returned. Without it, load does.
    undo: Callable[[Value], object] | None = None
    # An optimizer's is, since a scheduler may write to its groups as it loads.
    is_last: bool = False


@dataclass
class Plan:
    is_strict: bool = True
    blocks: Blocks = field(default_factory=Blocks)
    paths: list[str] = field(default_factory=list)  # of the blocks
    # Indexes of the blocks that fill the state's own arrays, and of those made for it.
    live: list[int] = field(default_factory=list)
    new: list[int] = field(default_factory=list)
    # Pairs of blocks whose arrays are tied here, and were saved apart.
    must_match: list[tuple[int, int]] = field(default_factory=list)
    # The state's arrays that get all their elements.
    filled: list[Array] = field(default_factory=list)
    # These run before the new arrays are filled.
    first: list[Callable[[], object]] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    # These run after the live arrays are filled, and must not fail.
    last: list[Callable[[], object]] = field(default_factory=list)
    replicated_paths: list[str] = field(default_factory=list)
    misfits: list[str] = field(default_factory=list)
    # The options of load that would mend some of them.
    options: set[Option] = field(default_factory=set)
    # By the path of a call, those that may help if it fails.
    options_if_refused: dict[str, set[Option]] = field(default_factory=lambda: collections.defaultdict(set))
    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    _claims: dict[int, tuple[Value, Node]] = field(default_factory=dict)

    def claim(self, container: Value, node: Node) -> bool:
        """Is False if the state holds container in another place too, where it is to get other contents."""
        first = self._claims.setdefault(id(container), (container, node))[1]
        return first is node or bool(first == node)

    def release(self, container: Value) -> None:
        del self._claims[id(container)]

    def read(self, name: str, view: View, path: str, group: list[int]) -> None:
        """group is live or new."""
        group.append(len(self.paths))
        self.paths.append(path)
        self.blocks.add(name, view)

    def misfit(self, path: str, problem: str, *options: Option) -> None:
        self.misfits.append(f"{path} {problem}")
        self.options.update(options)

    def note_missing(self, path: str, advice: str = "") -> None:
        self.missing.append(path)
        if self.is_strict:
            self.misfit(path, f"is not in the checkpoint{advice}", "strict")

    def note_unexpected(self, path: str, problem: str = "is in the checkpoint, and not in the state") -> None:
        self.unexpected.append(path)
        if self.is_strict:
            self.misfit(path, problem, "strict")

    def match_keys(
        self, items: Mapping[Value, Value], stored: Mapping[Value, Node], path: str
    ) -> dict[Value, Node]:
        """Returns the nodes for the keys that both have, and notes the others."""
        present = {key: node for key, node in stored.items() if node is not GAP}
        if items.keys() != present.keys():
            for key in (*items, *present):
                if key not in present:
                    self.note_missing(child_path(path, key))
                elif key not in items:
                    self.note_unexpected(child_path(path, key))
        return {key: present[key] for key in items if key in present}
