"""Kill one trainer about once a minute, in three set-ups. Print the goodput of each as JSON.

A step waits, as for a GPU, and then changes the state. All three are killed at the same moments,
and save durably in the background, equally often.
"""

import argparse
import concurrent.futures
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch

WAYS = ("memory", "durable", "dcp")


def steps_with_ckpt(args: argparse.Namespace, state: dict[str, torch.Tensor]) -> Iterator[int]:
    """Save through a Saver, and perhaps to memory too."""
    import ckpt

    has_memory = args.train == "memory"
    memory_dir = args.memory if has_memory else None
    with ckpt.Saver(args.folder / "root", keep=ckpt.Keep(last=2), memory_dir=memory_dir) as saver:
        yield from saver.steps(state, 10**9, every=args.every, memory_every=1 if has_memory else None)


def steps_with_dcp(args: argparse.Namespace, state: dict[str, torch.Tensor]) -> Iterator[int]:
    """Save with async_save, and resume from the newest folder that has its metadata."""
    import torch.distributed.checkpoint as dcp

    def complete() -> list[int]:
        return sorted(int(file.parent.name) for file in args.folder.glob("*/.metadata"))

    step, saving = max(complete(), default=0), None
    if step:
        dcp.load(state, checkpoint_id=args.folder / str(step))
    while True:
        yield step
        step += 1
        if step % args.every == 0:
            if isinstance(saving, concurrent.futures.Future):
                saving.result()
            for old in complete()[:-1]:
                shutil.rmtree(args.folder / str(old))
            saving = dcp.async_save(state, checkpoint_id=args.folder / str(step))


def train(args: argparse.Namespace) -> None:
    """Log each step, and when it began and ended."""
    torch.set_num_threads(1)
    state = {f"w{i}": torch.zeros(1 << 20) for i in range(args.mib // 4)}
    with (args.folder / "steps").open("a", buffering=1) as log:
        for step in (steps_with_dcp if args.train == "dcp" else steps_with_ckpt)(args, state):
            began = time.time()
            assert state["w0"][0] == step
            time.sleep(args.step_seconds)
            for tensor in state.values():
                tensor += 1
            print(step, began, time.time(), file=log)


def measure(way: str, folder: Path, memory: str, kills: list[float]) -> dict[str, float]:
    """Goodput is the time within the steps that were kept, over that from the first step to the last."""
    folder.mkdir()
    command = [sys.executable, *sys.argv, f"--train={way}", f"--folder={folder}", f"--memory={memory}"]
    for moment in kills:
        with subprocess.Popen(command) as trainer:
            time.sleep(moment - time.time())
            assert trainer.poll() is None
            trainer.kill()
    lines = [[float(word) for word in line.split()] for line in (folder / "steps").read_text().splitlines()]
    kept = {step: ended - began for step, began, ended in lines}
    result = {
        "goodput": sum(kept.values()) / (lines[-1][2] - lines[0][1]),
        "steps_redone": len(lines) - len(kept),
    }
    if way != "dcp":
        time.sleep(2)  # the trainer's host is writing its record
        report = subprocess.check_output(
            [os.environ.get("CKPT_BIN", "ckpt"), "report", folder / "root", "--json"]
        )
        result["reported_goodput"] = json.loads(report)["goodput"]
    return result


def main() -> None:
    """Run the set-ups side by side, since they mostly wait."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=10, help="how many a restart follows")
    parser.add_argument("--mib", type=int, default=256)
    parser.add_argument("--step-seconds", type=float, default=1)
    parser.add_argument("--every", type=int, default=20, help="steps between durable saves")
    parser.add_argument("--folder", type=Path, default=Path("."), help="where the checkpoints go")
    parser.add_argument("--memory", default="/dev/shm", help="a tmpfs")
    parser.add_argument("--train", choices=WAYS, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.train:
        train(args)
        return
    # Kills at exact minutes would always hit the same point between two saves.
    draw = random.Random(0)
    kills = [time.time() + 60 * (i + 1) + draw.uniform(-10, 10) for i in range(args.kills)]
    kills.append(kills[-1] + 30)
    with (
        tempfile.TemporaryDirectory(dir=args.folder) as folder,
        tempfile.TemporaryDirectory(dir=args.memory) as memory,
        concurrent.futures.ThreadPoolExecutor() as pool,
    ):
        results = pool.map(lambda way: measure(way, Path(folder, way), memory, kills), WAYS)
        print(json.dumps(dict(zip(WAYS, results, strict=True))))


if __name__ == "__main__":
    main()
