"""Runs the ckpt binary and turns its exit codes into exceptions."""

import functools
import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, SupportsFloat

from .._errors import CorruptError, DivergedError, Error, FencedError, NoCheckpointError, UsageError, log
from .._types import Checkpoint, checkpoint_fields

_ERRORS = {
    cls.exit_code: cls for cls in (UsageError, NoCheckpointError, CorruptError, FencedError, DivergedError)
}


def flags(**values: object) -> list[str]:
    """Spells keywords as flags, leaving out None and False."""
    return [
        "--" + name.replace("_", "-") + ("" if value is True else f"={value}")
        for name, value in values.items()
        if value is not None and value is not False
    ]


def annotation_flags(
    metrics: Mapping[str, SupportsFloat] | None, labels: Mapping[str, str] | None
) -> list[str]:
    numbers = {name: float(value) for name, value in (metrics or {}).items()}
    return _pairs("metric", numbers) + _pairs("label", labels or {})


def _pairs(flag: str, values: Mapping[str, object]) -> list[str]:
    for name in values:
        if not name or "=" in name:
            raise UsageError(f"{flag} name {name!r} must not be empty or hold '='")
    return [f"--{flag}={name}={value}" for name, value in values.items()]


def repeated(flag: str, values: str | Sequence[str]) -> list[str]:
    """Spells a flag once for each value. A string is one value."""
    return [f"--{flag}={value}" for value in ([values] if isinstance(values, str) else values)]


@functools.cache
def _installed_binary() -> Path | None:
    """Returns the binary that came in this package's wheel. PATH may lack it, or hold another release's."""
    site = Path(__file__).parents[2]
    installed = next(iter(importlib.metadata.distributions(name="ckpt", path=[str(site), *sys.path])), None)
    recorded = [
        Path(str(file.locate())) for file in (installed and installed.files) or () if file.name == "ckpt"
    ]
    # `pip install --target` moves the scripts after it has recorded their place.
    return next((place for place in (site / "bin/ckpt", *recorded) if place.is_file()), None)


class Command:
    def __init__(self, binary: str | os.PathLike[str] | None) -> None:
        name = os.fspath(binary or os.environ.get("CKPT_BIN") or _installed_binary() or "ckpt")
        found = shutil.which(name)
        if found is None:
            raise Error(f"cannot find the program {name!r}: put ckpt on PATH, or set CKPT_BIN to it")
        self.binary = os.path.abspath(found)

    def run(
        self,
        verb: str,
        options: Sequence[str],
        *operands: str,
        also_accept: int = 0,
    ) -> Any:  # noqa: ANN401
        """Returns the decoded JSON output. also_accept is an exit code that is no failure."""
        result = subprocess.run(
            [self.binary, verb, "--json", *options, "--", *operands],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            # Launchers signal the trainer's whole process group to ask for a last
            # checkpoint. That must not abort this command.
            start_new_session=True,
            check=False,
        )
        diagnostics = result.stderr.decode(errors="replace").strip()
        if result.returncode < 0:
            raise Error(f"ckpt {verb} was killed by signal {-result.returncode}")
        if result.returncode not in (0, also_accept):
            raise _ERRORS.get(result.returncode, Error)(diagnostics)
        if diagnostics:
            log.warning("%s", diagnostics)
        return json.loads(result.stdout)


def list_checkpoints(command: Command, root: str) -> list[Checkpoint]:
    try:
        records = command.run("ls", [], root)
    except NoCheckpointError:
        return []
    return [Checkpoint(**checkpoint_fields(record)) for record in records]
