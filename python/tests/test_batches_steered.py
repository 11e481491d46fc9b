"""ckpt.Batches resumes exactly when training changes its samplers or its dataset."""

import copy

import pytest
import torch
from data_rig import Stream, plain, quiet, seed_all
from torch.utils.data import DataLoader, DistributedSampler, SubsetRandomSampler, WeightedRandomSampler

import ckpt

pytestmark = quiet
STEPS = 9


class Growing:
    size = 4

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return index

    def state_dict(self):
        return {"size": self.size}

    def load_state_dict(self, state):
        self.size = state["size"]


class Shuffling:
    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        return iter(torch.randperm(self.dataset.size).tolist())


class Capped:
    """Reads its setting for each index."""

    def __init__(self):
        self.cap = 2

    def __iter__(self):
        return (torch.randint(self.cap, ()).item() for _ in range(7))


class Mixing:
    """Reads its weights for each index."""

    def __init__(self):
        self.weights = torch.ones(8)

    def __iter__(self):
        return (torch.multinomial(self.weights, 1).item() for _ in range(8))


def growing(sampler=None, **options):
    dataset = Growing()
    loader = DataLoader(dataset, 2, shuffle=not sampler, sampler=sampler and sampler(dataset), **options)
    return loader, lambda step, _: setattr(dataset, "size", {1: 7, 5: 10}.get(step, dataset.size)), {}


def growing_list():
    rows = [0, 1, 2]
    return DataLoader(rows, 2, shuffle=True), lambda *_: rows.append(len(rows)), {"rows": rows}


def weighted(sampler=None, *, in_state):
    sampler = sampler or WeightedRandomSampler(torch.ones(8), 8)

    def steer(_, batch):
        sampler.weights[batch] *= 0.1

    return DataLoader(range(8), 2, sampler=sampler), steer, {"weights": sampler.weights} if in_state else {}


def setting(sampler, name, value_at, **options):
    loader = DataLoader(range(50), 2, sampler=sampler, **options)
    return loader, lambda step, _: setattr(sampler, name, value_at(step)), {}


def reweighted():
    base = torch.arange(1, 9).double()
    return setting(WeightedRandomSampler(base, 6), "weights", lambda step: base ** (step - 4))


def ramp(dataset=range(17), **options):
    loader = DataLoader(dataset, 2, **options)
    cutter = loader.batch_sampler
    return (
        loader,
        lambda step, _: setattr(cutter, "batch_size", {1: 4, 5: 3}.get(step, cutter.batch_size)),
        {},
    )


JOBS = {
    "growing": growing,
    "growing under a sampler": lambda: growing(Shuffling),
    "growing list": growing_list,
    "weights in the state": lambda: weighted(in_state=True),
    "weights": lambda: weighted(in_state=False),
    "weights read in mid-epoch": lambda: weighted(Mixing(), in_state=True),
    "new weights": reweighted,
    "new subset": lambda: setting(SubsetRandomSampler([0, 1, 2]), "indices", lambda step: [step, 20, 30]),
    "number": lambda: setting(Capped(), "cap", lambda step: 5 * step + 3),
    "ramp": lambda: ramp(shuffle=True),
    "ramp that drops": lambda: ramp(shuffle=True, drop_last=True),
    "ramp over a stream": lambda: ramp(Stream()),
}
WITH_WORKERS = {
    "growing in workers": lambda: growing(num_workers=1),
    "number in workers": lambda: setting(Capped(), "cap", lambda step: 5 * step + 3, num_workers=1),
    "ramp in workers": lambda: ramp(shuffle=True, drop_last=True, num_workers=1, persistent_workers=True),
}


class Job:
    def __init__(self, make):
        seed_all(0)
        loader, self.steer, others = make()
        self.state = {"data": ckpt.Batches(loader)} | others

    def run(self, start, stop):
        batches = []
        for step in range(start, stop):
            batches.append(plain(batch := next(self.state["data"])))
            self.steer(step, batch)
        return batches


@pytest.fixture(scope="module")
def saver(tmp_path_factory):
    with ckpt.Saver(tmp_path_factory.mktemp("root"), keep=ckpt.Keep(last=1)) as opened:
        yield opened


@pytest.mark.parametrize(
    "name", [*JOBS, *(pytest.param(each, marks=pytest.mark.long) for each in WITH_WORKERS)]
)
def test_restarts_and_rollbacks_give_the_batches_of_an_unbroken_run(saver, name):
    make = (JOBS | WITH_WORKERS)[name]
    want, job = Job(make).run(0, STEPS), Job(make)
    for step in range(STEPS - 1):
        assert job.run(step, step + 1) == [want[step]]
        saver.save(job.state, step=step)
        job = Job(make)
        for _ in range(1 if name in WITH_WORKERS else 2):
            saver.load(job.state)
            assert job.run(step + 1, STEPS) == want[step + 1 :]
        saver.load(job.state)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_new_batch_size_holds_from_the_next_batch(workers):
    assert Job(lambda: ramp(num_workers=workers)).run(0, 3) == [[0, 1], [2, 3], [4, 5, 6, 7]]


@pytest.mark.parametrize(("size", "ranks", "want"), [(2, 1, 4), (3, 1, 3), (2, 2, 4)])
def test_a_ramp_comes_back_unless_the_script_has_another_size(size, ranks, want):
    job = Job(lambda: ramp(range(40), sampler=DistributedSampler(range(40), 1, 0)))
    job.run(0, 3)
    data = ckpt.Batches(DataLoader(range(40), size, sampler=DistributedSampler(range(40), ranks, 0)))
    data.load_state_dict(copy.deepcopy(job.state["data"].state_dict()))
    assert len(next(data)) == want


def test_a_ramp_goes_back_to_a_save_from_before_it(saver):
    job = Job(ramp)
    saver.save(job.state, step=0)
    want = job.run(0, 4)
    saver.load(job.state)
    assert job.run(0, 4) == want


def test_growth_that_no_state_holds_is_reported(caplog):
    job, again = Job(growing_list), Job(growing_list)
    job.run(0, 1)
    again.state["data"].load_state_dict(job.state["data"].state_dict())
    again.run(1, 2)
    assert "had 4 examples at the save, and has 3 now" in caplog.text
