"""What the tests of Saver and Reader share."""

import contextlib
import json
import os
import subprocess
import sys
import textwrap
import time
import urllib.parse
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import pytest

import ckpt

BINARY = os.environ.get("CKPT_BIN", "ckpt")

Process = subprocess.Popen[str]


def command(*args: object) -> str:
    return subprocess.run([BINARY, *map(str, args)], capture_output=True, text=True, check=True).stdout


def remote_root(variable: str) -> str:
    """Returns a new root below the URL in that variable, or skips the test."""
    if variable not in os.environ:
        pytest.skip(f"set {variable} to run this test")
    base = urllib.parse.urlsplit(os.environ[variable])
    return base._replace(path=f"{base.path}/{uuid.uuid4().hex}").geturl()


def stored_steps(root: Path) -> list[int]:
    return [checkpoint.step for checkpoint in ckpt.Reader(root).list()]


def stored_names(root: Path, number: int) -> list[str]:
    """Returns the name of every tensor and shard in a checkpoint's files, sorted."""
    names = []
    for file in (root / f"ckpt-{number:08d}").rglob("*.safetensors"):
        data = file.read_bytes()
        names += json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    return sorted(names)


def flip_last_byte(root: Path, number: int) -> None:
    file = max((root / f"ckpt-{number:08d}").rglob("*.safetensors"))
    data = bytearray(file.read_bytes())
    data[-1] ^= 1
    file.write_bytes(data)


@contextlib.contextmanager
def outage(root: Path) -> Iterator[None]:
    """Puts a file where the claims' folder was, so that no save can begin."""
    claims, moved = root / ".ckpt/claims", root.parent / "claims"

    def link_to(target: Path) -> None:
        """It is atomic, since a save may be under way."""
        (root.parent / "link").symlink_to(target)
        (root.parent / "link").replace(claims)

    if not claims.is_symlink():
        claims.rename(moved)
    link_to(Path(os.devnull))
    try:
        yield
    finally:
        link_to(moved)


def wait_until(condition: Callable[[], object], seconds: float = 300) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)


def is_running(pid: int) -> bool:
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True, check=False)
    return state.stdout.strip()[:1] not in ("", "Z")


class Processes:
    """Runs scripts that find ckpt imported, and ROOT set."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._started: list[Process] = []

    def start(self, script: str, below: Sequence[str] = (), **env: str) -> Process:
        """below is a command that is to start Python."""
        source = f"import ckpt, os, signal, sys, time\nROOT = 'root'\n{textwrap.dedent(script)}"
        return self._start(["-c", source], env, below)

    def start_ranks(self, size: int, script: str) -> list[Process]:
        """Starts ranks that know of each other only through the launcher's variables."""
        launch = {"CKPT_WORLD_SIZE": str(size), "CKPT_LAUNCH": uuid.uuid4().hex}
        script = f"RANK = int(os.environ['CKPT_RANK'])\n{textwrap.dedent(script)}"
        return [self.start(script, CKPT_RANK=str(rank), **launch) for rank in range(size)]

    def run_file(self, size: int, file: Path, *args: str) -> None:
        """Runs a program on so many ranks. It gets a rendezvous URL, its rank, size and args."""
        rendezvous = f"file://{self._folder}/{uuid.uuid4().hex}"
        succeed(
            *(self._start([str(file), rendezvous, str(rank), str(size), *args], {}) for rank in range(size))
        )

    def _start(self, args: list[str], env: dict[str, str], below: Sequence[str] = ()) -> Process:
        process = subprocess.Popen(
            [*below, sys.executable, "-u", *args],
            cwd=self._folder,
            env=os.environ | env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        self._started.append(process)
        return process

    def kill_all(self) -> None:
        for process in self._started:
            process.kill()
            process.wait()
            for pipe in (process.stdin, process.stdout):
                assert pipe
                pipe.close()


def read_line(process: Process) -> str:
    assert process.stdout
    line = process.stdout.readline()
    assert line, f"the process ended with {process.wait()}"
    return line.strip()


def succeed(*processes: Process) -> None:
    """Returns as soon as one fails, since the others may wait for it."""
    wait_until(lambda: any(p.poll() for p in processes) or all(p.poll() == 0 for p in processes))
    assert [process.poll() for process in processes] == [0] * len(processes)
