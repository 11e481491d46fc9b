"""examples/evaluator."""

import json
import runpy
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import jobs
import pytest
import rig


def run_main(output: Path, *args: object) -> None:
    sys.argv = ["main.py", *map(str, args)]
    with output.open("w") as sys.stdout:
        runpy.run_path(str(jobs.EXAMPLES / "evaluator/main.py"), run_name="__main__")
    sys.stdout = sys.__stdout__


def test_the_best_two_are_kept_and_the_best_opens_with_from_pretrained(root: Path, tmp_path: Path) -> None:
    def run(role: str, *args: str) -> list[Any]:
        """Returns what a process of its own prints."""
        output = tmp_path / role
        jobs.succeed(partial(run_main, output, role, root, *args))
        return [json.loads(line) for line in output.read_text().splitlines()]

    with ThreadPoolExecutor() as pool:
        scores, _ = pool.map(run, ["evaluate", "train"])
    assert [score["step"] for score in scores] == [20, 40, 60, 80, 100, 120]
    best, second = sorted(scores, key=lambda score: score["loss"])[:2]
    assert max(best["step"], second["step"]) < 100, "the newest would be kept without any score"

    # However far behind the evaluator was, the prune after this save has every score.
    run("train", "--steps=121")
    assert rig.stored_steps(root) == sorted([best["step"], second["step"], 121])
    assert run("export", f"--out={tmp_path / 'best'}") == [
        {"step": best["step"], "loss": pytest.approx(best["loss"]), "after 3 4 5": "6"}
    ]
