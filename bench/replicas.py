"""Time what comparing replicas adds to a background save's stall, on two DDP ranks. Print JSON."""

import argparse
import json
import statistics
import tempfile
import time
from unittest import mock

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import spawn

import ckpt
from ckpt._state import replicas

RANKS = 2


def stall(saver: ckpt.Saver, model: torch.nn.Module) -> float:
    """Time one background save, once the last is over."""
    saver.wait()
    dist.barrier()
    start = time.perf_counter()
    saver.save({"model": model}, step=1, background=True)
    return time.perf_counter() - start


def measure(rank: int, folder: str, mib: int, rounds: int) -> None:
    """Alternate saves that compare with saves that take the replicas for equal."""
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{folder}/meet", rank=rank, world_size=RANKS)
    layers = [torch.nn.Linear(1024, 1024, bias=False) for _ in range(mib // 4)]
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
    compared, trusted = [], []
    with ckpt.Saver(f"{folder}/root", keep=ckpt.Keep(last=1)) as saver:
        stall(saver, model)
        for _ in range(rounds):
            compared.append(stall(saver, model))
            with mock.patch.object(replicas, "compare", return_value=replicas.Comparison(is_complete=True)):
                trusted.append(stall(saver, model))
    if rank == 0:
        with_it, without = statistics.median(compared), statistics.median(trusted)
        print(json.dumps({"stall_s": with_it, "uncompared_stall_s": without, "ratio": with_it / without}))
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=1024)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        spawn(measure, (scratch, args.mib, args.rounds), RANKS)  # type: ignore[no-untyped-call]
