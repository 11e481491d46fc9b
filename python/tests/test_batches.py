"""ckpt.Batches gives the batches of an unbroken run, or refuses."""

import copy
import itertools
import random

import pytest
import torch
from data_rig import (
    CountingSampler,
    InPlaceSampler,
    LazySampler,
    Noisy,
    PlacedStream,
    ShuffledBatches,
    Stream,
    generator,
    noise,
    plain,
    quiet,
    seed_all,
)
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler, WeightedRandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

import ckpt

pytestmark = quiet
SEVEN = range(7)


class PlacedSampler:
    """Its count is stale between epochs, and its order is not in its state."""

    def __init__(self):
        self.yielded = self.start = 0

    def __iter__(self):
        self.yielded, self.start = self.start, 0
        for index in torch.randperm(7).tolist()[self.yielded :]:
            self.yielded += 1
            yield index

    def state_dict(self):
        return {"yielded": self.yielded}

    def load_state_dict(self, state):
        self.yielded = self.start = state["yielded"]


class Wrapping:
    """A stateful loader whose state after its last batch is that before its first."""

    def __init__(self):
        self.place = self.epoch = 0

    def __len__(self):
        return 4

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        for place in range(self.place, 4):
            self.place = (place + 1) % 4
            yield self.epoch, place

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class Hidden:
    """Keeps its generator in no attribute."""

    def __init__(self):
        rng = random.Random(1)
        self.draw = lambda: rng.random()

    def __iter__(self):
        return (self.draw() for _ in range(4))


class Doubling:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        return (2 * batch for batch in self.loader)


def persistent(data, loader=DataLoader, **options):
    return loader(data, 2, num_workers=1, persistent_workers=True, **options)


LOADERS = {
    "shuffled": lambda: DataLoader(Noisy(), 2, shuffle=True),
    "own generator": lambda: DataLoader(Noisy(), 2, shuffle=True, generator=generator(), drop_last=True),
    "unbatched": lambda: DataLoader(Noisy(), None, sampler=RandomSampler(SEVEN, True, 3, generator())),
    "weighted": lambda: DataLoader(Noisy(), 2, sampler=WeightedRandomSampler([1] * 7, 7)),
    "distributed": lambda: DataLoader(Noisy(), 2, sampler=DistributedSampler(SEVEN, 1, 0)),
    "lazy sampler": lambda: DataLoader(Noisy(), 2, sampler=LazySampler()),
    "counting sampler": lambda: DataLoader(Noisy(), 2, sampler=CountingSampler()),
    "in-place sampler": lambda: DataLoader(Noisy(), 2, sampler=InPlaceSampler()),
    "stateful sampler": lambda: DataLoader(Noisy(), 2, sampler=PlacedSampler()),
    "batch sampler": lambda: DataLoader(Noisy(), batch_sampler=ShuffledBatches()),
    "torchdata": lambda: StatefulDataLoader(Noisy(), 2, shuffle=True),
    "torchdata distributed": lambda: StatefulDataLoader(
        SEVEN, 2, sampler=StatefulDistributedSampler(SEVEN, 1, 0)
    ),
    "stream": lambda: DataLoader(Stream(), 2),
    "torchdata stream": lambda: StatefulDataLoader(Stream(), 2),
    "placed stream": lambda: DataLoader(PlacedStream(), 2),
    "placed noisy stream": lambda: StatefulDataLoader(PlacedStream(is_noisy=True), 2),
    "placed shuffled stream": lambda: StatefulDataLoader(PlacedStream(shuffles=True), 2),
    "placed stream with both": lambda: StatefulDataLoader(PlacedStream(shuffles=True, is_noisy=True), 2),
    "wrapping": Wrapping,
    "enclosed generator": Hidden,
    "wrapper": lambda: Doubling(DataLoader(Noisy(), 2, shuffle=True)),
    "list": lambda: [torch.ones(2), {"a": "text"}, None, 3],
}
WITH_WORKERS = {
    "workers": lambda: DataLoader(Noisy(), 2, sampler=LazySampler(), num_workers=2),
    "persistent": lambda: persistent(Noisy(), shuffle=True),
    "stateful sampler ahead": lambda: persistent(Noisy(), sampler=PlacedSampler()),
    "stream in workers": lambda: DataLoader(Stream(), 2, num_workers=2),
    "persistent stream": lambda: persistent(Stream()),
    "placed stream in workers": lambda: StatefulDataLoader(PlacedStream(is_noisy=True), 2, num_workers=2),
    "persistent placed stream": lambda: persistent(
        PlacedStream(shuffles=True, is_noisy=True), StatefulDataLoader
    ),
    "persistent within": lambda: Doubling(persistent(Noisy(), shuffle=True)),
}
NO_WAY_BACK = {
    "generator": lambda: (noise() for _ in itertools.count()),
}
ALL = LOADERS | WITH_WORKERS | NO_WAY_BACK


def take(data, count):
    """The trainer draws too."""
    return [(plain(next(data)), data.epoch, noise())[:2] for _ in range(count)]


def fresh(name, seed=0):
    seed_all(seed)
    return ckpt.Batches(ALL[name]())


@pytest.fixture(scope="module")
def saver(tmp_path_factory):
    with ckpt.Saver(tmp_path_factory.mktemp("root"), keep=ckpt.Keep(last=1)) as opened:
        yield opened


@pytest.mark.parametrize("name", ALL)
def test_a_chain_of_resumes_gives_the_batches_of_an_unbroken_run(saver, name):
    """Each new process is seeded otherwise, looks at a batch first, and gets none of the generators back."""
    want, got, data = take(fresh(name), 13), [], fresh(name)
    for count in (1, 3, 2, 3) if name in WITH_WORKERS else [1] * 9:
        got += take(data, count)
        saver.save({"data": data}, step=len(got))
        data = fresh(name, seed=0 if name in NO_WAY_BACK else len(got))
        next(data)
        saver.load({"data": data})
        assert data.epoch == got[-1][1]
    assert got + take(data, 4) == want


@pytest.mark.parametrize("name", LOADERS | WITH_WORKERS)
def test_it_goes_back_and_saving_changes_nothing(name):
    want, states = take(fresh(name), 10), []
    trainers, data = noise(), fresh(name)
    for step in range(10):
        states.append(copy.deepcopy(data.state_dict()))
        assert take(data, 1) == [want[step]]
    assert noise() == trainers
    for step in (6,) if name in WITH_WORKERS else (6, 4, 1, 8):
        data.load_state_dict(states[step])
        assert take(data, 10 - step) == want[step:]
