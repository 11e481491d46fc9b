"""torchdata's StatefulDataLoader."""

from .._arrays.lookup import derives_from
from .stateful import StatefulKind
from .values import Value


class LoaderKind(StatefulKind):
    def owns(self, cls: type) -> bool:
        return derives_from(cls, "torchdata.stateful_dataloader", "StatefulDataLoader")

    def set_state(self, value: Value, state: Value) -> None:
        value.load_state_dict(state)
        # This makes the iterator that the next iter() returns. Making it draws from torch's
        # generator, which must happen before that is restored.
        value.state_dict()


KIND = LoaderKind()
