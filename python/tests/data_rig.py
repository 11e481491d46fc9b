"""The datasets, samplers and jobs that the tests of Batches and of bare loaders share."""

import random

import numpy as np
import pytest
import torch
from torch.utils.data import IterableDataset, get_worker_info

quiet = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")


def mostly_quick(names, slow):
    """Leaves all but the first two of the slow names to the long checks."""
    return [pytest.param(name, marks=[pytest.mark.long] * (name in list(slow)[2:])) for name in names]


def seed_all(seed):
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def noise():
    return torch.rand(1).item() + random.random() + np.random.normal()


def generator(seed=5):
    return torch.Generator().manual_seed(seed)


def plain(batch):
    return batch.tolist() if hasattr(batch, "tolist") else batch


class Noisy:
    """Draws from every global generator, and from one of its own."""

    def __init__(self, *, own=True):
        self.rng = np.random.default_rng(1) if own else None
        self.loaded = []

    def __len__(self):
        return 7

    def __getitem__(self, index):
        self.loaded.append(index)
        return 100 * index + noise() + (self.rng.random() if self.rng else 0)


class Stream(IterableDataset):
    """Each worker shuffles its share with a global generator, and adds noise."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def share(self):
        worker = get_worker_info()
        return list(range(7))[worker.id :: worker.num_workers] if worker else list(range(7))

    def __iter__(self):
        for item in random.sample(self.share(), len(self.share())):
            yield 1000 * self.epoch + 100 * item + noise()


class PlacedStream(Stream):
    """Knows its place, but not the order that it draws, nor its noise."""

    def __init__(self, *, shuffles=False, is_noisy=False):
        self.shuffles, self.is_noisy = shuffles, is_noisy
        self.place = self.start = 0
        self.loaded = []

    def __iter__(self):
        self.place, self.start = self.start, 0
        return self.read()

    def read(self):
        items = random.sample(self.share(), len(self.share())) if self.shuffles else self.share()
        for item in items[self.place :]:
            self.place += 1
            self.loaded.append(item)
            yield 1000 * self.epoch + 100 * item + (noise() if self.is_noisy else 0)

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = self.start = state["place"]


class LazySampler:
    """Draws each index when it is asked for, between the trainer's own draws."""

    def __iter__(self):
        return (torch.randint(7, ()).item() for _ in range(7))


class CountingSampler:
    def __init__(self):
        self.passes = 0

    def __iter__(self):
        yield from random.Random(self.passes).sample(range(7), 7)
        self.passes += 1


class InPlaceSampler:
    def __init__(self):
        self.indices = list(range(7))

    def __iter__(self):
        random.shuffle(self.indices)
        return iter(self.indices)


class ShuffledBatches:
    def __iter__(self):
        yield from random.sample([[0, 1, 2], [3], [4, 5], [6]], 4)
