"""Runs functions as real processes, which are forked from one that has imported the frameworks."""

import multiprocessing
import multiprocessing.connection
import multiprocessing.util
import os
import random
import runpy
import signal
import sys
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path

import safetensors.torch
import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

import ckpt

EXAMPLES = Path(__file__).parents[3] / "examples"

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        *("pytest", "ckpt.accelerate", "ckpt.dcp", "ckpt.lightning", "ckpt.transformers"),
        *("torch.distributed.fsdp", "transformers.models.gpt2.modeling_gpt2"),
    ]
)

Work = Callable[[], object]


def run(work: Work, size: int = 1, *, before: Work | None = None) -> list[int | None]:
    """Returns each rank's exit status. Once one is killed or fails, the others are killed."""
    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            _context.Process(target=_be_rank, args=(work, before, rank, size, folder)) for rank in range(size)
        ]
        try:
            for rank in ranks:
                rank.start()
            while alive := [rank.sentinel for rank in ranks if rank.exitcode is None]:
                if any(rank.exitcode not in (None, 0, 75) for rank in ranks):
                    break
                assert multiprocessing.connection.wait(alive, 300), "timed out"
        finally:
            for rank in ranks:
                if rank.is_alive():
                    rank.kill()
                    rank.join()
        return [rank.exitcode for rank in ranks]


def succeed(work: Work, size: int = 1) -> None:
    assert run(work, size) == [0] * size


def _be_rank(work: Work, before: Work | None, rank: int, size: int, folder: str) -> None:
    os.chdir(folder)
    if size > 1:
        place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
        os.environ.update({name: str(value) for name, value in place.items()}, MASTER_ADDR="127.0.0.1")
        # Through a file, since a TCP store would listen on every interface.
        dist.init_process_group("gloo", init_method=f"file://{folder}/meet", rank=rank, world_size=size)
    if before:
        before()
    work()


class Signal:
    """Makes one rank send itself a signal, some seconds after so many optimizer steps."""

    def __init__(self, number: int, steps: int, rank: int = 0, delay: float = 0) -> None:
        self.number, self.steps, self.rank, self.delay = number, steps, rank, delay

    def __call__(self) -> None:
        ckpt._schedule._MEETING_INTERVAL = 0  # so that the ranks stop at that very step
        if self.rank == int(os.environ.get("RANK", "0")):
            register_optimizer_step_post_hook(self._count)

    def _count(self, *_: object) -> None:
        self.steps -= 1
        if self.steps == 0 and self.delay:
            threading.Timer(self.delay, os.kill, (os.getpid(), self.number)).start()
        elif self.steps == 0:
            os.kill(os.getpid(), self.number)


def kill_at_random(work: Work, root: str | Path, size: int, *, kills: int, steps: tuple[int, int]) -> None:
    """Kills so many runs, each after a number of steps in that range, and lets the last one end."""
    choose = random.Random(int(os.environ.get("CKPT_TEST_SEED", "13")))
    for _ in range(kills):
        kill = Signal(signal.SIGKILL, choose.randint(*steps), choose.randrange(size), choose.uniform(0, 0.01))
        assert -signal.SIGKILL in run(work, size, before=kill)
    stored = ckpt.Reader(root).list()
    assert stored, "no run got as far as a save"
    # A run that started over would end with the right bits too.
    assert run(work, size, before=_Count(stored[-1].step, root)) == [0] * size


class _Count:
    """Fails a run that takes more steps than remain after a stored one."""

    def __init__(self, stored: int, root: str | Path) -> None:
        self.steps, self.root = stored, root

    def __call__(self) -> None:
        register_optimizer_step_post_hook(self._count)
        multiprocessing.util.Finalize(None, self._check, exitpriority=0)

    def _count(self, *_: object) -> None:
        self.steps += 1

    def _check(self) -> None:
        # One more, since DCP takes a step to give a fresh optimizer its state.
        if self.steps > ckpt.Reader(self.root).list()[-1].step + 1:
            os._exit(1)


def run_example(name: str, weights: Path, *args: object) -> None:
    """Runs examples/NAME/train.py, and writes the model that it ends with to weights."""
    sys.argv = ["train.py", *map(str, args)]
    destroy, dist.destroy_process_group = dist.destroy_process_group, lambda *_: None
    write_weights(runpy.run_path(str(EXAMPLES / name / "train.py"), run_name="__main__")["model"], weights)
    if dist.is_initialized():
        destroy()


def write_weights(model: torch.nn.Module, file: Path) -> None:
    whole = {
        name: (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).clone()
        for name, tensor in model.state_dict().items()
    }
    if not dist.is_initialized() or dist.get_rank() == 0:
        safetensors.torch.save_file(whole, file)


def assert_same_weights(file: Path, other: Path) -> None:
    torch.testing.assert_close(*map(safetensors.torch.load_file, (file, other)), rtol=0, atol=0)
