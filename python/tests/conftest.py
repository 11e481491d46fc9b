"""Fixtures. The tests run against the real binary, which CKPT_BIN or PATH must provide."""

import os
import signal
from collections.abc import Iterator
from pathlib import Path

import pytest
from rig import Processes

os.environ.update(
    OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1"
)
# A script's background jobs ignore Ctrl-C, and the tests that send it would wait for ever.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def root(tmp_path: Path) -> Path:
    return tmp_path / "root"


@pytest.fixture
def processes(tmp_path: Path) -> Iterator[Processes]:
    started = Processes(tmp_path)
    yield started
    started.kill_all()


def pytest_configure(config):
    config.addinivalue_line("markers", "long: runs only if CKPT_TEST_LONG is set")


def pytest_collection_modifyitems(items):
    if not os.environ.get("CKPT_TEST_LONG"):
        items[:] = [item for item in items if not item.get_closest_marker("long")]
