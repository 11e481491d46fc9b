"""ckpt.lightning."""

import signal
import threading
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import jobs
import lightning
import pytest
import rig
import torch
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, FSDPStrategy
from torch.utils.data import DataLoader, Dataset, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import ckpt.lightning
from ckpt._arrays.memory import Memory
from ckpt._engine import memory_saves
from ckpt._state import overlap

pytestmark = pytest.mark.filterwarnings("ignore")


class Noisy(Dataset):
    """Draws from the global generator, as augmentations do."""

    def __init__(self, noise: float = 0.1) -> None:
        self.noise = noise

    def __len__(self) -> int:
        return 12

    def __getitem__(self, index: int) -> torch.Tensor:
        return torch.arange(4.0).add(index).sin() + self.noise * torch.randn(4)


class Stream(IterableDataset):
    def __iter__(self) -> Iterator[torch.Tensor]:
        return (torch.arange(4.0).add(index).sin() for index in range(12))


class StatefulStream(IterableDataset):
    index = 0

    def __iter__(self) -> Iterator[torch.Tensor]:
        while self.index < 12:
            self.index += 1
            yield torch.arange(4.0).add(self.index).sin()
        self.index = 0

    def state_dict(self) -> dict[str, int]:
        return {"index": self.index}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.index = state["index"]


LOADERS = {
    "plain": lambda: DataLoader(Noisy(), 2, shuffle=True),
    "own generator": lambda: DataLoader(Noisy(), 2, shuffle=True, generator=torch.Generator().manual_seed(1)),
    "workers": lambda: DataLoader(Noisy(), 2, shuffle=True, num_workers=1),
    "persistent": lambda: DataLoader(Noisy(0), 2, shuffle=True, num_workers=1, persistent_workers=True),
    "stream": lambda: DataLoader(Stream(), 2),
    "stateful": lambda: StatefulDataLoader(Noisy(), 2, shuffle=True),
    "stateful stream": lambda: StatefulDataLoader(StatefulStream(), 2),
}


class Model(lightning.LightningModule):
    """It changes its state in all the places that come after a callback's hooks."""

    def __init__(self, crash_at: int | None = None) -> None:
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout(0.2), torch.nn.Linear(4, 1))
        self.register_buffer("hooks", torch.zeros(4))
        self.crash_at, self.first_step = crash_at, None

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        if self.first_step is None:
            self.first_step = self.global_step
        if self.global_step == self.crash_at:
            raise ZeroDivisionError
        return (self.layers(batch) - 1).square().mean()

    def validation_step(self, batch: torch.Tensor) -> None:
        self.hooks[0] += not self.trainer.sanity_checking
        self.log("score", float(abs(self.global_step - 6)))

    def on_train_batch_end(self, *_: object) -> None:
        self.hooks[1] += 1

    def on_train_epoch_start(self) -> None:
        self.hooks[2] += 1

    def configure_optimizers(self) -> dict[str, Any]:
        optimizer = torch.optim.Adam(self.parameters(), lr=0.05)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, factor=0.5)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "score"}}


def fit(
    checkpoint: ckpt.lightning.Checkpoint | None,
    loader: str = "plain",
    crash_at: int | None = None,
    ckpt_path: Path | None = None,
    **settings: object,
) -> Model:
    torch.manual_seed(0)
    model = Model(crash_at)
    trainer = lightning.Trainer(
        callbacks=[checkpoint] if checkpoint else [],
        enable_checkpointing=checkpoint is not None,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        accelerator="cpu",
        **{"max_epochs": 3} | settings,
    )
    trainer.fit(model, LOADERS[loader](), DataLoader(Noisy(), 12), ckpt_path=ckpt_path)
    return model


def assert_same(model: Model, other: Model) -> None:
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("loader", "settings"),
    [
        *((loader, {}) for loader in LOADERS),
        ("plain", {"val_check_interval": 2}),
        ("plain", {"accumulate_grad_batches": 4, "max_epochs": 6}),
        ("stateful", {"max_epochs": -1, "max_steps": 16}),
        ("plain", {"reload_dataloaders_every_n_epochs": 1}),
    ],
    ids=str,
)
def test_resumes_exactly(root: Path, loader: str, settings: dict[str, Any]) -> None:
    """An epoch has 6 batches. The unbroken run has no plug-in, which must change nothing."""
    want = fit(None, loader, **settings)
    checkpoint = ckpt.lightning.Checkpoint(root, every=1)
    for step in (1, 4, 6, 7, 8, 11):
        with pytest.raises(ZeroDivisionError):
            fit(checkpoint, loader, step, **settings)
    got = fit(checkpoint, loader, **settings)
    assert got.first_step == 11
    assert_same(got, want)
    assert rig.stored_steps(root) == list(range(1, want.global_step + 1))
    assert_same(fit(checkpoint, loader, **settings), want)


@pytest.mark.parametrize("loader", ["plain", "stateful stream"])
def test_finished_run_can_be_made_longer(root: Path, loader: str) -> None:
    checkpoint = ckpt.lightning.Checkpoint(root)
    for steps in (8, 12, 15):
        got = fit(checkpoint, loader, max_steps=steps)
    assert_same(got, fit(None, loader, max_steps=15))
    assert [(c.step, c.epoch) for c in ckpt.Reader(root).list()] == [(6, 1), (8, 1), (12, 2), (15, 2)]


def test_resumes_exactly_from_memory(root: Path, tmp_path: Path, monkeypatch) -> None:
    ask = memory_saves.ask  # no save is skipped, however busy the machine
    monkeypatch.setattr(memory_saves, "ask", lambda host, **options: ask(host, **options | {"wait": True}))
    checkpoint = ckpt.lightning.Checkpoint(root, every=100, memory_every=1, memory_dir=tmp_path / "memory")
    for step in (4, 6, 11):
        with pytest.raises(ZeroDivisionError):
            fit(checkpoint, crash_at=step)
    got = fit(checkpoint)
    assert got.first_step == 11
    assert_same(got, fit(None))
    assert rig.stored_steps(root) == [5, 7, 12, 18]


def test_an_overlapped_copy_runs_beside_the_closure(root, monkeypatch):
    monkeypatch.setattr(overlap, "_SMALLEST", 64)
    copied, write, step, in_step = [], Memory.write, Model.training_step, threading.Event()

    def late_write(*args):
        copied.append(in_step.wait(60))
        write(*args)

    def training_step(self, batch):
        in_step.set()
        return step(self, batch)

    monkeypatch.setattr(Memory, "write", late_write)
    monkeypatch.setattr(Model, "training_step", training_step)
    monkeypatch.setattr(Model, "on_train_batch_end", lambda *_: in_step.clear())
    checkpoint = ckpt.lightning.Checkpoint(root, every=1, overlap=True)
    with pytest.raises(ZeroDivisionError):
        fit(checkpoint, crash_at=5)
    assert copied == [True] * 4 * 3 and rig.stored_steps(root) == [1, 2, 3, 4, 5]
    monkeypatch.setattr(Memory, "write", write)
    assert_same(fit(checkpoint, max_epochs=2), fit(None, max_epochs=2))


def test_best_is_kept_and_no_metric_is_carried_over(root: Path) -> None:
    fit(ckpt.lightning.Checkpoint(root, every=7, keep=ckpt.Keep(last=1, best=1, best_by="score:min")))
    best, last = ckpt.Reader(root).list()
    assert (best.step, best.metrics, last.step) == (6, {"score": 0}, 18)
    model = Model()
    ckpt.Reader(root).load({"state_dict": model}, number=best.number)
    assert_same(model, fit(None, max_epochs=1))


def test_ckpt_path_counts_only_on_a_first_run(tmp_path: Path, root: Path) -> None:
    fit(None, max_epochs=1).trainer.save_checkpoint(tmp_path / "start.ckpt")
    resume = partial(fit, ckpt.lightning.Checkpoint(root), ckpt_path=tmp_path / "start.ckpt")
    first = resume(max_epochs=2)
    again = resume(max_epochs=2)
    assert (first.first_step, again.first_step) == (6, None)
    assert_same(again, first)


def test_damage_falls_back(root: Path, caplog: pytest.LogCaptureFixture) -> None:
    want = fit(ckpt.lightning.Checkpoint(root))
    rig.flip_last_byte(root, 3)
    got = fit(ckpt.lightning.Checkpoint(root))
    assert got.first_step == 12 and "damaged" in caplog.text
    assert_same(got, want)


class OwnWay(DDPStrategy):
    """Saves by itself, as the strategies for DeepSpeed and FSDP1 do. Those start only on a GPU."""

    def save_checkpoint(self, *_: object) -> None: ...


def fit_in_its_own_way(root: Path) -> None:
    with pytest.raises(ckpt.UsageError, match="does not work under OwnWay"):
        fit(ckpt.lightning.Checkpoint(root), strategy=OwnWay(), devices=2)


def test_a_strategy_that_saves_by_itself_is_refused(root: Path) -> None:
    jobs.succeed(partial(fit_in_its_own_way, root), 2)
    assert not root.exists()
    for real in (DeepSpeedStrategy, FSDPStrategy):
        assert real.save_checkpoint is not DDPStrategy.save_checkpoint


@pytest.mark.parametrize("size", [1, 2])
def test_killed_example_ends_as_an_unbroken_one(tmp_path: Path, root: Path, size: int) -> None:
    want, got = tmp_path / "want", tmp_path / "got"
    options = (f"--devices={size}", f"--epochs={4 * size}")
    jobs.succeed(partial(jobs.run_example, "lightning", want, tmp_path / "unbroken", *options), size)
    example = partial(jobs.run_example, "lightning", got, root, *options)
    assert jobs.run(example, size, before=jobs.Signal(signal.SIGTERM, 10, rank=size - 1)) == [75] * size
    assert rig.stored_steps(root) == [7, 10]
    jobs.kill_at_random(example, root, size, kills=2, steps=(15, 30))
    jobs.assert_same_weights(got, want)

    # On another number of ranks, or with no Trainer at all.
    jobs.succeed(
        partial(jobs.run_example, "lightning", got, root, f"--devices={3 - size}", "--epochs=9"), 3 - size
    )
    assert ckpt.Reader(root).load({"global_step": 0}).epoch == 9
