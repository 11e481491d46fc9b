"""Ordinary trainers of many kinds are killed with SIGKILL, and must end with the bits of an unbroken run."""

import itertools
import os
import random
import signal

import pytest
import torch
from runs import assert_same
from torch import nn, optim
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, IterableDataset, WeightedRandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

import ckpt

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")

TOTAL = 10
DATA = torch.linspace(-1, 1, 48).reshape(12, 4).sin()


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.GRU(2, 3, batch_first=True), nn.Linear(3, 4)

    def forward(self, inputs):
        return self.head(self.cell(inputs.reshape(-1, 2, 2))[1][0])


class Noisy(IterableDataset):
    def __iter__(self):
        return (row + torch.randn(4) for row in DATA)


def tied():
    first, second = nn.Linear(4, 4), nn.Linear(4, 4)
    second.weight = first.weight
    return nn.Sequential(first, nn.Tanh(), second)


MODELS = {
    "dropout": lambda: nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 4)),
    "batch norm": lambda: nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)),
    "lazy": lambda: nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d()),
    "recurrent": Recurrent,
    "tied": tied,
}
OPTIMIZERS = {
    "SGD": lambda parameters: optim.SGD(parameters, lr=0.05, momentum=0.9, nesterov=True),
    "AdamW": lambda parameters: optim.AdamW(
        [{"params": parameters[:1], "lr": 0.02}, {"params": parameters[1:]}]
    ),
    "Adam": lambda parameters: optim.Adam(parameters, lr=torch.tensor(0.03), amsgrad=True),
    "RMSprop": lambda parameters: optim.RMSprop(parameters, momentum=0.5, centered=True, foreach=True),
    "NAdam": optim.NAdam,
}
SCHEDULERS = {
    "one cycle": lambda o: lr_scheduler.OneCycleLR(o, 0.05, total_steps=TOTAL + 1),
    "restarts": lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 2, 2),
    "plateau": lambda o: lr_scheduler.ReduceLROnPlateau(o, patience=0, cooldown=1),
    "sequential": lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o, total_iters=2), lr_scheduler.ExponentialLR(o, 0.8)], [2]
    ),
    "lambda": lambda o: lr_scheduler.LambdaLR(o, lambda step: 1 / (1 + step)),
}
LOADERS = {
    "shuffled": lambda: DataLoader(DATA, 3, shuffle=True),
    "own generator": lambda: DataLoader(DATA, 5, shuffle=True, generator=torch.Generator().manual_seed(1)),
    "weighted": lambda: DataLoader(DATA, 4, sampler=WeightedRandomSampler(range(1, 13), 12)),
    "stateful": lambda: StatefulDataLoader(DATA, 4, shuffle=True),
    "stream": lambda: DataLoader(Noisy(), 3),
}
ACCUMULATIONS = (1, 3)
KILLS_PER_TRAINER = 4


def trainers(count):
    """Between them, any two choices meet."""
    rng = random.Random(0)
    unused = list(itertools.product(MODELS, OPTIMIZERS, SCHEDULERS, LOADERS, ACCUMULATIONS))
    unmet = {pair for trainer in unused for pair in itertools.combinations(trainer, 2)}
    for _ in range(count):
        best = max(
            rng.sample(unused, 100), key=lambda t: len(unmet.intersection(itertools.combinations(t, 2)))
        )
        unused.remove(best)
        unmet.difference_update(itertools.combinations(best, 2))
        yield pytest.param(best, sorted(rng.sample(range(1, TOTAL), KILLS_PER_TRAINER)), id=str(best))
    assert not unmet


def train(root, choices, kill_at=None):
    """Without a root it does not use ckpt's loop."""
    torch.manual_seed(0)
    model = MODELS[choices[0]]()
    optimizer = OPTIMIZERS[choices[1]](list(model.parameters()))
    scheduler, data = SCHEDULERS[choices[2]](optimizer), ckpt.Batches(LOADERS[choices[3]]())
    scaler, losses = torch.amp.GradScaler("cpu", growth_interval=2), []
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    state |= {"data": data, "scaler": scaler, "losses": losses}

    def make_step(step):
        inputs = next(data)
        loss = (model(inputs) - inputs).square().mean()
        scaler.scale(loss).backward()
        losses.append(loss.item())
        if step == kill_at:
            os.kill(os.getpid(), signal.SIGKILL)
        if (step + 1) % choices[4] == 0:
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            scheduler.step(*losses[-1:] if choices[2] == "plateau" else ())

    if root is None:
        for step in range(TOTAL):
            make_step(step)
    else:
        with ckpt.Saver(root, ranks=ckpt.Ranks()) as saver:
            steps = saver.steps(state, TOTAL, every=kill_at)
            assert len(losses) == steps.step
            for step in steps:
                make_step(step)
    return model.state_dict(), optimizer.state_dict()["state"], losses


def train_until_killed(root, choices, step):
    child = os.fork()
    if child == 0:
        try:
            train(root, choices, step)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL


@pytest.mark.parametrize(("choices", "kills"), list(trainers(52)))
def test_a_killed_trainer_ends_with_the_same_bits(root, choices, kills):
    want = train(None, choices)
    for step in kills:
        train_until_killed(root, choices, step)
    assert_same(train(root, choices), want)
    assert [found.step for found in ckpt.Reader(root).list()] == [*kills, TOTAL]
