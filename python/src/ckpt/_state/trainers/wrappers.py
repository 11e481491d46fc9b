"""Steps into a framework's loop where it has no hook."""

import operator
from collections.abc import Callable, Iterable
from typing import Any

from ..._errors import UsageError


def require(trainer: object, members: Iterable[str], framework: str, owner: str = "Trainer") -> None:
    """Refuses a release that lacks one of these dotted names, even if only a resume would use it."""
    for member in members:
        try:
            operator.attrgetter(member)(trainer)
        except AttributeError:
            raise UsageError(f"ckpt does not work with {framework}, whose {owner} lacks {member}") from None


class Wrappers:
    """Replaces methods of single objects, until remove is called."""

    def __init__(self) -> None:
        self._replaced: list[tuple[object, str, object]] = []

    def around(self, owner: object, name: str, call: Callable[..., Any]) -> None:
        """call gets the method, and then its arguments."""
        self._replaced.append((owner, name, vars(owner).get(name)))
        vars(owner)[name] = _Wrapper(owner, name, call)

    def add(
        self,
        owner: object,
        name: str,
        *,
        before: Callable[[], object] = lambda: None,
        after: Callable[[], object] = lambda: None,
    ) -> None:
        def call(method: Callable[..., object], /, *args: object, **kwargs: object) -> object:
            before()
            result = method(*args, **kwargs)
            after()
            return result

        self.around(owner, name, call)

    def remove(self) -> None:
        while self._replaced:
            owner, name, own = self._replaced.pop()
            if own is None:
                vars(owner).pop(name, None)
            else:
                vars(owner)[name] = own


class _Wrapper:
    def __init__(self, owner: object, name: str, call: Callable[..., object]) -> None:
        self._owner, self._name, self._call = owner, name, call
        self._method = getattr(owner, name)

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self._call(self._method, *args, **kwargs)

    def __reduce__(self) -> tuple[object, ...]:
        """A copy of the owner, such as a spawned worker gets, has the plain method."""
        return getattr, (self._owner, self._name)
