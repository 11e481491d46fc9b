"""A DistributedDataParallel trainer that survives being killed.

    torchrun --standalone --nproc-per-node 2 --max-restarts 3 train.py --root runs/pytorch

It learns a generated classification task. However often it is interrupted, it ends with
the same digest. SIGTERM or SIGUSR1 makes all ranks save at the same step and exit with 75.
"""

import argparse
import hashlib
import json
import os
import signal
import sys
import threading
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import ckpt

FEATURES, CLASSES, BATCH = 32, 10, 64
HELD_OUT_SEED = 2**32 - 1


class Trainer:
    def __init__(self) -> None:
        torch.manual_seed(0)
        self.teacher = torch.randn(FEATURES, CLASSES)
        self.model = nn.Sequential(
            nn.Linear(FEATURES, 128), nn.ReLU(), nn.Dropout(0.1), nn.Linear(128, CLASSES)
        )
        self.parallel = nn.parallel.DistributedDataParallel(self.model)
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=3e-3)
        torch.manual_seed(1 + dist.get_rank())  # each rank drops different units

    def batch(self, seed: int, size: int) -> tuple[torch.Tensor, torch.Tensor]:
        inputs = torch.randn(size, FEATURES, generator=torch.Generator().manual_seed(seed))
        return inputs, (inputs @ self.teacher).argmax(1)

    def train(self, step: int) -> float:
        # The batch depends only on the step, so the step is all the data position there is.
        inputs, labels = self.batch(step * dist.get_world_size() + dist.get_rank(), BATCH)
        loss = nn.functional.cross_entropy(self.parallel(inputs), labels)
        self.optimizer.zero_grad()
        torch.autograd.backward(loss)
        self.optimizer.step()
        return loss.item()

    def save(self, directory: Path) -> None:
        rank = dist.get_rank()
        if rank == 0:  # the same on every rank, so written once
            state = {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}
            torch.save(state, directory / "state.pt")
        torch.save(torch.get_rng_state(), directory / f"rng-{rank}.pt")

    def load(self, directory: Path, saved_ranks: int) -> None:
        state = torch.load(directory / "state.pt")
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        if dist.get_rank() < saved_ranks:
            torch.set_rng_state(torch.load(directory / f"rng-{dist.get_rank()}.pt"))

    def accuracy(self) -> float:
        inputs, labels = self.batch(HELD_OUT_SEED, 4096)
        return float((self.model.eval()(inputs).argmax(1) == labels).float().mean())

    def digest(self) -> str:
        digest = hashlib.sha256()
        for weight in self.model.parameters():
            for tensor in (weight, *(v for _, v in sorted(self.optimizer.state[weight].items()))):
                digest.update(tensor.detach().numpy().tobytes())
        return digest.hexdigest()


def join_ranks() -> None:
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    else:
        alone = dist.HashStore()  # type: ignore[attr-defined]
        dist.init_process_group("gloo", store=alone, rank=0, world_size=1)


def any_rank(value: bool) -> bool:
    """Signals reach ranks at different steps, and all must stop at the same one."""
    flag = torch.tensor(int(value))
    dist.all_reduce(flag, dist.ReduceOp.MAX)
    return bool(flag)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--root", default=os.environ.get("CKPT_ROOT", "runs/pytorch"), help="path or URL")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--save-every", type=int, default=100, metavar="STEPS")
    args = parser.parse_args()
    if args.save_every < 1:
        parser.error("--save-every must be at least 1")

    signalled = threading.Event()
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda *_: signalled.set())
    join_ranks()
    trainer = Trainer()

    with ckpt.Store(args.root, keep=ckpt.Keep(last=3), ranks=ckpt.Ranks.from_torch()) as store:
        with store.restore(merge=True) as found:
            step = resumed_from = found.step if found else 0
            if found:
                trainer.load(found.directory, found.world_size)

        stopping = False
        while step < args.steps and not stopping:
            loss = trainer.train(step)
            step += 1
            stopping = any_rank(signalled.is_set())
            if stopping or step % args.save_every == 0 or step == args.steps:
                with store.save(step=step, metrics={"loss": loss}, background=True) as directory:
                    trainer.save(directory)

    if dist.get_rank() == 0:
        result = {"accuracy": trainer.accuracy(), "digest": trainer.digest()}
        print(json.dumps({"step": step, "resumed_from": resumed_from} | result), flush=True)
    dist.destroy_process_group()
    return os.EX_TEMPFAIL if step < args.steps else 0


if __name__ == "__main__":
    sys.exit(main())
