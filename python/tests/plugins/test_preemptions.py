"""Signals at random moments, in every loop, to every target, and with every kind of worker."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("count", [6, pytest.param(108, marks=pytest.mark.long)])
def test_no_finished_step_is_lost(tmp_path, count):
    program = [sys.executable, Path(__file__).with_name("preemptions.py"), tmp_path, str(count)]
    done = subprocess.run(program, capture_output=True, text=True, check=False)
    assert done.stdout.endswith(f"{count} preemptions lost no step\n"), done.stderr
