"""What Lightning's own checkpoint leaves out. A resumed run must end as an unbroken one."""

import copy
import pickle
import random
from collections import OrderedDict
from functools import partial

import jobs
import lightning
import numpy
import pytest
import torch
import torchmetrics
from lightning.pytorch import callbacks
from test_lightning import Noisy, StatefulStream, Stream
from torch import nn
from torch.nn.utils import prune
from torch.utils.data import DataLoader, RandomSampler, Sampler, Subset
from torchdata.stateful_dataloader import StatefulDataLoader

import ckpt.lightning

pytestmark = pytest.mark.filterwarnings("ignore")


class Model(lightning.LightningModule):
    """An epoch has 6 batches."""

    crash_at = None

    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
        self.head = nn.Sequential(nn.Dropout(0.2), nn.Linear(4, 1))
        self.steps = []

    def loss(self, batch):
        batch = torch.cat(batch) if isinstance(batch, list) else batch
        return (self.head(self.backbone(batch)) - batch[:, :1]).square().mean()

    def on_train_batch_start(self, *_):
        if self.crash_at is not None and self.global_step >= self.crash_at:
            raise ZeroDivisionError
        self.steps.append(self.global_step)

    def training_step(self, batch):
        return self.loss(batch)

    def validation_step(self, batch):
        self.log("val", self.loss(batch))

    def train_dataloader(self):
        return DataLoader(Noisy(), 2, shuffle=True)

    def val_dataloader(self):
        return DataLoader(Noisy(0), 12)

    def configure_optimizers(self):
        return torch.optim.Adam([p for p in self.parameters() if p.requires_grad], lr=0.05)


def fit(root, model, crash_at=None, seed=0, others=list, datamodule=None, **settings):
    lightning.seed_everything(seed, verbose=False)
    model = model()
    model.crash_at = crash_at
    trainer = lightning.Trainer(
        callbacks=[*others(), *([ckpt.lightning.Checkpoint(root, every=1)] if root else [])],
        enable_checkpointing=bool(root),
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        accelerator="cpu",
        **{"max_epochs": 3} | settings,
    )
    trainer.fit(model, datamodule=datamodule and datamodule())
    return model


def assert_same(got, want):
    assert got.global_step == want.global_step
    outcomes = [(dict(model.state_dict()), model.trainer.callback_metrics) for model in (got, want)]
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)


class Logging(Model):
    def __init__(self):
        super().__init__()
        self.mean, self.seen = torchmetrics.MeanMetric(), torchmetrics.CatMetric()
        errors = [torchmetrics.MeanSquaredError(squared=squared) for squared in (True, False)]
        self.errors = torchmetrics.MetricCollection(dict(zip("ab", errors, strict=True)))

    def training_step(self, batch, index):
        loss = self.loss(batch)
        for metric in (self.mean, self.seen):
            metric.update(loss.detach())
        self.errors.update(batch[0], batch[1])
        self.log_dict({"train": loss, "mean": self.mean, **self.errors}, on_step=False, on_epoch=True)
        self.log("worst", loss, on_epoch=True, reduce_fx="max")
        if index == 0:
            self.log("first", loss, on_step=False, on_epoch=True)
        return loss

    def on_train_epoch_end(self):
        self.log("all so far", self.seen.compute().sum())

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
        by_the_last_validation = {"scheduler": plateau, "monitor": "val", "interval": "step", "strict": False}
        return [optimizer], [by_the_last_validation]


class Unordered(Model):
    """Stands for a set of parameters, whose order is another at each start."""

    def configure_optimizers(self):
        parameters = list(self.parameters())
        random.shuffle(parameters)
        return torch.optim.Adam(parameters, lr=0.05)


class Hooked(Model):
    """Its hooks set what no checkpoint holds, and reset what one does."""

    scale, noted = 1.0, 0.0

    def __init__(self):
        super().__init__()
        self.register_buffer("anchor", torch.zeros(4))
        self.backbone.requires_grad_(False)

    def on_train_start(self):
        self.anchor.copy_(self.head[1].weight[0].detach())

    def on_train_epoch_start(self):
        optimizer = self.trainer.optimizers[0]
        self.scale, self.noted = 1 + self.global_step + random.random(), self.noted + 1
        self.head[0].p += 0.1
        optimizer.param_groups[0]["lr"] *= 0.5
        if self.current_epoch == 1:
            optimizer.add_param_group({"params": self.backbone.requires_grad_().parameters()})
            prune.random_unstructured(self.head[1], "weight", 1)

    def training_step(self, batch):
        if self.global_step == 7:
            self.backbone[1].eval()
        return self.loss(batch + self.anchor * self.noted) * self.scale

    def on_save_checkpoint(self, checkpoint):
        checkpoint["noted"] = self.noted

    def on_load_checkpoint(self, checkpoint):
        self.noted = checkpoint.pop("noted")


class Growing(Model):
    """It gets a module and a parameter of the optimizer's only in a hook, which also wraps a part."""

    def on_train_start(self):
        self.teacher = copy.deepcopy(self.head).requires_grad_(False)
        self.head = nn.Sequential(OrderedDict(_orig_mod=self.head))  # as torch.compile names it
        self.outside = [nn.Parameter(torch.ones(()))]
        self.trainer.optimizers[0].add_param_group({"params": self.outside})

    def training_step(self, batch):
        return self.loss(batch + self.teacher(batch)) * self.outside[0].square()


class Counting(lightning.Callback):
    def on_train_start(self, trainer, model):
        self.count = 0

    def on_train_batch_end(self, trainer, model, *_):
        self.count += 1
        model.log("count", float(self.count))

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class Manual(Model):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, index):
        fast, slow = self.optimizers()
        fast.zero_grad()
        self.manual_backward(self.loss(batch))
        fast.step()
        if index % 4 == 3:
            slow.step()
            slow.zero_grad()

    def configure_optimizers(self):
        return [torch.optim.Adam(part.parameters(), lr=0.05) for part in (self.head, self.backbone)]


class WideMoments(torch.optim.SGD):
    def step(self, closure):
        closure()
        for parameter in self.param_groups[0]["params"]:
            moment = self.state[parameter].setdefault("moment", torch.zeros_like(parameter).double())
            parameter.data -= 0.05 * moment.mul_(0.9).add_(parameter.grad)


class Restarting(Model):
    def training_step(self, batch):
        self.log("rate", self.optimizers().param_groups[0]["lr"])
        return self.loss(batch)

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 3)]


class Jittered(Noisy):
    def __init__(self):
        self.generator = numpy.random.default_rng(1)

    def __getitem__(self, index):
        return torch.arange(4.0).add(index + self.generator.random()).sin()


class Reshuffling(Sampler):
    """It counts its epochs, and shuffles the order that it had before."""

    def __init__(self):
        self.passes, self.order = 0, list(range(12))

    def __len__(self):
        return 12

    def __iter__(self):
        self.passes += 1
        random.Random(self.passes).shuffle(self.order)
        return iter(self.order)


class CountingData(lightning.LightningDataModule):
    count = 0

    def collate(self, rows):
        self.count += 1
        return torch.stack(rows) * self.count

    def train_dataloader(self):
        return DataLoader(Noisy(), 2, collate_fn=self.collate)

    def val_dataloader(self):
        return DataLoader(Noisy(0), 12)

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def having(**methods):
    return {"model": type("Variant", (Model,), methods)}


def loading(loaders):
    return having(train_dataloader=lambda _: loaders())


def calling(*makers):
    return {"others": lambda: [make() for make in makers]}


PERSISTENT = {"num_workers": 1, "persistent_workers": True}
SHORT = Subset(Noisy(), range(8))
CASES = {
    "running metrics": {"model": Logging},
    "order of parameters": {"model": Unordered, "gradient_clip_val": 0.1},
    "hooks": {"model": Hooked, **calling(Counting)},
    "growth in a hook": {"model": Growing},
    "pending gradients": {"model": Manual},
    "type of moments": having(configure_optimizers=lambda self: WideMoments(self.parameters())),
    "wide weights": {"precision": "64-true"},
    "rare validation": {"model": Restarting, "check_val_every_n_epoch": 2},
    "pruning": calling(partial(callbacks.ModelPruning, "l1_unstructured", amount=0.2)),
    "pruning that stays": calling(
        partial(callbacks.ModelPruning, "random_unstructured", amount=0.2, make_pruning_permanent=False)
    ),
    "fine-tuning": calling(partial(callbacks.BackboneFinetuning, 1, train_bn=False)),
    "averaging": calling(partial(callbacks.StochasticWeightAveraging, 0.01, 1, annealing_epochs=3)),
    "accumulation": calling(partial(callbacks.GradientAccumulationScheduler, {1: 2})) | {"max_epochs": 4},
    "persistent workers that draw": loading(lambda: DataLoader(Noisy(), 2, shuffle=True, **PERSISTENT)),
    "persistent workers that do not": having(
        train_dataloader=lambda _: DataLoader(torch.eye(12, 4), 2, shuffle=True, **PERSISTENT),
        val_dataloader=lambda _: DataLoader(torch.eye(12, 4), 12, **PERSISTENT),
    ),
    "stateful with workers": loading(lambda: StatefulDataLoader(Noisy(), 2, shuffle=True, num_workers=1)),
    "stateful with a sampler": loading(
        lambda: StatefulDataLoader(Noisy(), 2, sampler=RandomSampler(Noisy()))
    ),
    "two loaders": loading(lambda: [StatefulDataLoader(Noisy(), 2), DataLoader(SHORT, 4, shuffle=True)]),
    "two streams": loading(lambda: [StatefulDataLoader(StatefulStream(), 2), DataLoader(Stream(), 2)]),
    "stateful with a generator": loading(
        lambda: StatefulDataLoader(Noisy(), 2, shuffle=True, generator=torch.Generator().manual_seed(1))
    ),
    "sampler with a memory": loading(lambda: DataLoader(Noisy(), 2, sampler=Reshuffling())),
    "step that reads": having(
        training_step=lambda self, dataloader_iter: self.loss(next(dataloader_iter)[0])
    ),
    "generator of a dataset": loading(lambda: DataLoader(Jittered(), 2)),
    "new data": having(train_dataloader=lambda self: DataLoader(torch.randn(12, 4) + self.current_epoch, 2))
    | {"reload_dataloaders_every_n_epochs": 2},
    "datamodule": {"datamodule": CountingData},
}
LONG = (
    "persistent workers that do not",
    "stateful with workers",
    "pruning that stays",
    "rare validation",
    "two streams",
    "stateful with a sampler",
)


@pytest.mark.parametrize("case", [pytest.param(c, marks=[pytest.mark.long] * (c in LONG)) for c in CASES])
def test_resume_is_exact(tmp_path, root, case):
    """Later starts have another seed, so whatever is random must come from the checkpoint."""
    run = partial(fit, **{"model": Model} | CASES[case])
    want = run(tmp_path / "unbroken" if "workers that draw" in case else None)
    for seed, step in enumerate((3, 6, 11)):
        with pytest.raises(ZeroDivisionError):
            run(root, crash_at=step, seed=seed)
    got = run(root, seed=9)
    assert got.steps[0] >= 11
    assert_same(got, want)
    if case in ("running metrics", "hooks", "wide weights", "pruning that stays"):
        assert_same(run(root, seed=10), want)


class StopAt(lightning.Callback):
    def on_train_batch_end(self, trainer, *_):
        trainer.should_stop |= trainer.global_step == 8


@pytest.mark.parametrize("stopper", [partial(callbacks.EarlyStopping, "val", 9, patience=1), StopAt])
def test_stopped_run_stays_stopped_while_it_has_its_stopper(root, stopper):
    want = fit(root, Model, **calling(stopper))
    got = fit(root, Model, **calling(stopper))
    assert want.global_step < 18 and not got.steps
    assert_same(got, want)
    assert fit(root, Model).global_step == 18


def test_more_time_trains_on(root):
    assert fit(root, Model, max_time={"microseconds": 1}).global_step < 18
    assert fit(root, Model, max_time={"days": 1}).global_step == 18


def test_script_may_freeze_more_and_may_not_optimize_more(tmp_path, root):
    def frozen():
        model = Model()
        model.backbone[0].requires_grad_(False)
        return model

    first = fit(root, Model, max_epochs=1)
    assert torch.equal(fit(root, frozen).backbone[0].weight, first.backbone[0].weight)
    fit(tmp_path / "frozen", frozen, max_epochs=1)
    with pytest.raises(ckpt.IncompatibleError, match=r"optimizer_states.0 has backbone.0.bias here"):
        fit(tmp_path / "frozen", Model)


class Tuned(CountingData):
    def __init__(self, transform=torch.sin):
        super().__init__()
        self.save_hyperparameters()


@pytest.mark.parametrize(
    ("path", "steps", "case"),
    [
        ("datamodule_hyper_parameters.transform", 0, {"model": Model, "datamodule": Tuned}),
        ("odd", 0, having(on_save_checkpoint=lambda self, saved: saved.update(odd=object()))),
        ("odd", 1, having(on_save_checkpoint=lambda self, saved: saved.update(odd=self.steps and object()))),
    ],
)
def test_what_cannot_be_saved_is_refused_by_the_first_step(root, path, steps, case):
    model = case["model"]()
    trainer = lightning.Trainer(callbacks=ckpt.lightning.Checkpoint(root), logger=False, max_epochs=1)
    with pytest.raises(ckpt.UsageError, match=f"{path} is a"):
        trainer.fit(model, datamodule=case.get("datamodule", CountingData)())
    assert trainer.global_step == steps


class Pickling(lightning.Callback):
    def on_train_batch_end(self, trainer, *_):
        copy = pickle.loads(pickle.dumps(trainer.datamodule.collate))
        assert copy.__self__.trainer.fit_loop.run.__self__ is copy.__self__.trainer.fit_loop


def test_trainer_can_be_sent_to_spawned_workers(root):
    assert fit(root, Model, datamodule=CountingData, max_steps=1, **calling(Pickling)).global_step == 1


def test_release_that_could_not_resume_is_refused_before_the_root_is_opened(root, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ckpt.UsageError, match=r"lightning 2\.5 or newer"):
        patch.setattr(lightning, "__version__", "2.4.0")
        fit(root, Model)
    with monkeypatch.context() as patch, pytest.raises(ckpt.UsageError, match=r"torch 2\.6 or newer"):
        patch.setattr(torch, "__version__", "2.5.1+cu124")
        ckpt.Saver(root)
    monkeypatch.delattr("lightning.pytorch.loops.loop._Loop.on_iteration_done")
    with pytest.raises(ckpt.UsageError, match="lacks fit_loop.on_iteration_done"):
        fit(root, Model)
    assert not root.exists()


def resume_on_two_ranks(root):
    unfreezing = calling(partial(callbacks.BackboneFinetuning, 1))  # which DDP then does not average
    run = partial(fit, model=Logging, devices=2, max_epochs=2, **unfreezing)
    want = run(None)
    with pytest.raises(ZeroDivisionError):
        run(root, crash_at=5)
    assert_same(run(root), want)


@pytest.mark.long
def test_each_rank_gets_its_own_metrics_and_unfrozen_weights(root):
    jobs.succeed(partial(resume_on_two_ranks, root), 2)
