"""Stateful objects that are not iterable, and may still hold one of torchdata's loaders."""

from .data import watching
from .loaders import LoaderKind
from .stateful import KIND as STATEFUL
from .values import Value


class LoaderHolderKind(LoaderKind):
    may_be_tried_before_training = True

    def owns(self, cls: type) -> bool:
        return STATEFUL.owns(cls) and not cls.__module__.startswith("torch.")

    def get_state(self, value: Value) -> Value:
        watching.watch(value)
        return watching.state_without_a_trace(value)

    def is_loader(self, value: Value) -> bool:
        return bool(watching.loaders_in(value))


KIND = LoaderHolderKind()
