"""A trainer with two DataLoaders that saves on SIGUSR1, and saves and exits on SIGTERM.

The step of each save is the signal's number.
"""

import multiprocessing
import os
import signal
import subprocess
from pathlib import Path

from torch.utils.data import DataLoader


def main() -> None:
    signals: list[int] = []
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda received, _: signals.append(received))
    loaders = [
        DataLoader(range(10**9), num_workers=2, multiprocessing_context=way) for way in ("fork", "spawn")
    ]
    batches = zip(*loaders, strict=True)

    def train() -> None:
        """Takes more batches than were prefetched, so every worker must be alive."""
        for _ in range(10):
            next(batches)

    train()
    for i, worker in enumerate(multiprocessing.active_children()):
        Path(f"worker-{i}").write_text(str(worker.pid))
    Path("out").mkdir()
    received = None
    while received != signal.SIGTERM:
        Path("ready").touch()
        while not signals:
            train()
        received = signals.pop()
        train()
        Path("out/model").write_text(str(received))
        subprocess.run([os.environ["CKPT_BIN"], "done", "out", f"--step={received}"], check=True)


if __name__ == "__main__":
    main()
