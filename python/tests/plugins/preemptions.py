"""Preempts trainers at random moments, and checks that each saves its last step and exits with 75.

Usage: preemptions.py FOLDER COUNT. It imports the frameworks once, and forks each trainer.
"""

import itertools
import os
import random
import signal
import sys
import time
from pathlib import Path

import torch
from torch import nn

import ckpt

LOOPS = ("steps", "lightning", "transformers")
TARGETS = ("trainer", "group", "every process")
WORKERS = ("forked", "persistent", "spawned", "none")
ACCUMULATION = 6  # more batches than a loader has ready, so a step needs its workers
PROMPT = 20  # seconds; a hang is what this is about


class Model(nn.Linear):
    def __init__(self):
        super().__init__(2, 1)

    def forward(self, inputs):
        time.sleep(0.003)
        return {"loss": super().forward(inputs).square().mean()}


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 4 * ACCUMULATION

    def __getitem__(self, index):
        return {"inputs": torch.ones(2) * index / 9}


def loader_options(workers):
    if workers == "none":
        return {}
    context = "spawn" if workers == "spawned" else "fork"
    return {"num_workers": 1, "multiprocessing_context": context, "persistent_workers": workers != "forked"}


def train_steps(root, loader, finished):
    model = Model()
    optimizer, data = torch.optim.SGD(model.parameters(), lr=0.01), ckpt.Batches(loader)
    with ckpt.Saver(root, keep=ckpt.Keep(last=1)) as saver:
        for step in saver.steps({"model": model, "optimizer": optimizer, "data": data}, 10**6, every=3):
            for _ in range(ACCUMULATION):
                model(**next(data))["loss"].backward()
            optimizer.step()
            optimizer.zero_grad()
            finished(step + 1)


def train_lightning(root, loader, finished):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()

        def training_step(self, batch):
            return self.model(**batch)["loss"]

        def on_train_batch_end(self, *_):
            finished(self.global_step)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False)
    callback = ckpt.lightning.Checkpoint(root, every=3, keep=ckpt.Keep(last=1))
    trainer = lightning.Trainer(
        max_epochs=10**6, accumulate_grad_batches=ACCUMULATION, callbacks=[callback], **quiet
    )
    trainer.fit(Module(), loader)


def train_transformers(root, loader, finished):
    import transformers

    class Trainer(transformers.Trainer):
        def get_train_dataloader(self):
            return self.accelerator.prepare(loader)

    class Tell(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            finished(state.global_step)

    options = {"max_steps": 10**6, "save_steps": 3, "gradient_accumulation_steps": ACCUMULATION}
    args = transformers.TrainingArguments(
        f"{root}-out", use_cpu=True, report_to=[], disable_tqdm=True, **options
    )
    ckpt.transformers.train(Trainer(Model(), args, train_dataset=Rows(), callbacks=[Tell()]), root)


def family(pid):
    children = [file.read_text().split() for file in Path(f"/proc/{pid}/task").glob("*/children")]
    return [pid, *(member for child in itertools.chain(*children) for member in family(int(child)))]


def send(pid, target, number):
    if target == "group":
        os.killpg(pid, number)
        return
    members = [pid]
    while target == "every process":
        try:
            members = family(pid)
            break
        except (FileNotFoundError, ProcessLookupError):  # a worker has just ended
            pass
    for member in reversed(members):
        try:
            os.kill(member, number)
        except ProcessLookupError:
            pass


def exit_code(pid):
    deadline = time.monotonic() + PROMPT
    while time.monotonic() < deadline:
        done, status = os.waitpid(pid, os.WNOHANG)
        if done:
            return os.waitstatus_to_exitcode(status)
        time.sleep(0.01)
    os.killpg(pid, signal.SIGKILL)
    return "a hang"


def preempt(folder, case, rng):
    """In the forked trainer it never returns: that leaves as a real one does, through Python's exit."""
    loop, target, workers, number = case
    root, log = folder / "-".join(map(str, case)), folder / "finished"
    log.write_text("")
    pid = os.fork()
    if pid == 0:
        os.setsid()
        loader = torch.utils.data.DataLoader(Rows(), **loader_options(workers))
        with log.open("a", buffering=1) as file:
            globals()[f"train_{loop}"](root, loader, lambda step: print(step, file=file))
        sys.exit("it has trained to the end")

    while not any(map(int, log.read_text().split())):
        assert os.waitpid(pid, os.WNOHANG) == (0, 0), f"{case} has ended by itself"
        time.sleep(0.01)
    time.sleep(rng.uniform(0, 0.3))
    send(pid, target, number)
    code = exit_code(pid)
    finished, saved = int(log.read_text().split()[-1]), [found.step for found in ckpt.Reader(root).list()]
    assert (code, saved[-1:]) == (75, [finished]), f"{case}: exit {code}, step {finished}, saved {saved}"


def main():
    import ckpt.lightning
    import ckpt.transformers  # noqa: F401

    folder, count, rng = Path(sys.argv[1]), int(sys.argv[2]), random.Random(0)
    # Every twelve cases pair each loop with each kind of worker, and every 36 are the whole matrix.
    for i in range(count):
        number = signal.SIGUSR1 if i % 5 == 4 else signal.SIGTERM
        preempt(folder, (LOOPS[i % 3], TARGETS[(i // 12 + i % 4 + 1) % 3], WORKERS[i % 4], number), rng)
    print(count, "preemptions lost no step")


if __name__ == "__main__":
    main()
