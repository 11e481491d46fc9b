"""Random generators that a state holds: Python's, NumPy's and PyTorch's."""

import random

from .._arrays.lookup import derives_from
from .stateful import StatefulKind
from .values import Value

_CLASSES = (("torch", "Generator"), ("numpy.random", "RandomState"), ("numpy.random", "Generator"))


class GeneratorKind(StatefulKind):
    def owns(self, cls: type) -> bool:
        return cls is random.Random or any(derives_from(cls, module, name) for module, name in _CLASSES)

    def get_state(self, value: Value) -> Value:
        if type(value) is random.Random:
            return value.getstate()
        if derives_from(type(value), "numpy.random", "Generator"):
            return value.bit_generator.state
        if derives_from(type(value), "numpy.random", "RandomState"):
            return value.get_state(legacy=False)
        return value.get_state()

    def set_state(self, value: Value, state: Value) -> None:
        if type(value) is random.Random:
            value.setstate(state)
        elif derives_from(type(value), "numpy.random", "Generator"):
            value.bit_generator.state = state
        else:
            value.set_state(state)


KIND = GeneratorKind()
