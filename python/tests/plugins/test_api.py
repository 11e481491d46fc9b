"""Holds the package to the names and parameters of each release. RECORD_RELEASE=NAME records one."""

import dataclasses
import importlib
import inspect
import os
from pathlib import Path

import pytest

RELEASES = Path(__file__).parents[3] / "internal/testing/compat/testdata/releases"
MODULES = ["ckpt", "ckpt.dcp", "ckpt.lightning", "ckpt.transformers", "ckpt.ps"]


def describe_call(name, function):
    """Yields what callers may rely on. A new parameter that they must give changes the first line."""
    parameters = inspect.signature(function).parameters.values()
    required = [
        p.name for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]
    yield f"{name} requires ({', '.join(required)})"
    for position, parameter in enumerate(parameters):
        if parameter.kind is not parameter.POSITIONAL_ONLY:
            yield f"{name} takes {parameter.name}"
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            yield f"{name} takes {parameter.name} at {position}"


def describe_class(name, cls):
    own = [base for base in cls.__mro__ if base.__module__.startswith("ckpt")]
    for base in cls.__mro__[1:]:
        if issubclass(base, BaseException) and not base.__name__.startswith("_"):
            yield f"{name} is {base.__name__}"
    if dataclasses.is_dataclass(cls):
        yield from (
            f"{name}.{field.name}" for field in dataclasses.fields(cls) if not field.name.startswith("_")
        )
    for member in {member for base in own for member in vars(base)}:
        if member == "__init__" or not member.startswith("_"):
            yield f"{name}.{member}"
            if inspect.isroutine(getattr(cls, member)):
                yield from describe_call(f"{name}.{member}", getattr(cls, member))


def describe_api(modules):
    for module in map(importlib.import_module, modules):
        for public in module.__all__:
            name, value = f"{module.__name__}.{public}", getattr(module, public)
            yield name
            yield from describe_class(name, value) if inspect.isclass(value) else describe_call(name, value)


@pytest.mark.parametrize("release", sorted(path.name for path in RELEASES.iterdir()))
def test_api_only_grows(release):
    current, recorded = set(describe_api(MODULES)), RELEASES / release / "python.txt"
    if os.environ.get("RECORD_RELEASE") == release:
        with recorded.open("x") as file:
            file.writelines(line + "\n" for line in sorted(current))
    promised = set(recorded.read_text().splitlines())
    assert "ckpt.Store.__init__ takes root" in promised
    assert promised - current == set()
