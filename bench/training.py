"""Train a transformer on one core, save at every step, and print as JSON how much speed each library costs.

The library has the other core. Each takes turns with steps that save nothing. A loss compares the medians.
"""

import argparse
import json
import os
import shutil
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

import ckpt

State = dict[str, Any]
# Yields once for each step, and saves after it.
Loop = Callable[[State, Path, int], Iterator[object]]
WARM_UP = 5  # steps, which hold the saves that overlap checks in full


def unsaved(state: State, folder: Path, steps: int) -> Iterator[object]:
    yield from range(steps)


def with_ckpt(*, overlap: bool) -> Loop:
    def loop(state: State, folder: Path, steps: int) -> Iterator[object]:
        with ckpt.Saver(folder, keep=ckpt.Keep(last=1)) as saver:
            yield from saver.steps(state, steps, every=1, overlap=overlap)

    return loop


def with_dcp(state: State, folder: Path, steps: int) -> Iterator[object]:
    """Saves in the background, and reuses its staging buffers."""
    stager, saving = DefaultStager(StagingOptions(False, False, False, False)), None
    for step in range(steps):
        yield step
        if saving:
            saving.result()
        shutil.rmtree(folder / str(step - 2), ignore_errors=True)
        started = dcp.async_save(state, checkpoint_id=folder / str(step), async_stager=stager, no_dist=True)
        assert isinstance(started, Future)
        saving = started
    assert saving
    saving.result()


def with_torch_save(state: State, folder: Path, steps: int) -> Iterator[object]:
    for step in range(steps):
        yield step
        with (folder / "new").open("wb") as file:
            torch.save({name: part.state_dict() for name, part in state.items()}, file)
            file.flush()
            os.fsync(file.fileno())
        (folder / "new").replace(folder / "state.pt")


LOOPS = {
    "none": unsaved,
    "ckpt, overlap": with_ckpt(overlap=True),
    "ckpt": with_ckpt(overlap=False),
    "dcp": with_dcp,
    "torch.save": with_torch_save,
}


def step_times(loop: Loop, state: State, tokens: torch.Tensor, steps: int) -> list[float]:
    model, optimizer, starts = state["model"], state["optimizer"], []
    with tempfile.TemporaryDirectory(dir=".") as folder:
        for _ in loop(state, Path(folder), WARM_UP + steps + 1):
            starts.append(time.perf_counter())
            optimizer.zero_grad(set_to_none=False)
            loss = torch.nn.functional.cross_entropy(
                model(tokens).flatten(0, 1), tokens.roll(-1, 1).flatten()
            )
            torch.autograd.backward(loss)
            optimizer.step()
    return [end - start for start, end in zip(starts[WARM_UP:], starts[WARM_UP + 1 :], strict=False)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=8, help="that are timed in each round")
    parser.add_argument("--batch", type=int, default=8, help="sequences of 128 tokens")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", message="torch.distributed is")
    torch.set_num_threads(1)
    width, words = 384, 4096
    block = torch.nn.TransformerEncoderLayer(width, 6, 4 * width, dropout=0, batch_first=True)
    model = torch.nn.Sequential(
        torch.nn.Embedding(words, width), torch.nn.TransformerEncoder(block, 6), torch.nn.Linear(width, words)
    )
    state = {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), lr=1e-4)}
    tokens = torch.randint(words, (args.batch, 128))
    times: dict[str, list[float]] = {name: [] for name in LOOPS}
    for _ in range(args.rounds):
        for name, loop in LOOPS.items():
            times[name] += step_times(loop, state, tokens, args.steps)
    alone = statistics.median(times.pop("none"))
    losses = {name: round(1 - alone / statistics.median(seconds), 4) for name, seconds in times.items()}
    mib = 3 * sum(parameter.nbytes for parameter in model.parameters()) >> 20
    print(json.dumps({"state_mib": mib, "step_s": round(alone, 3), "loss": losses}))


if __name__ == "__main__":
    main()
