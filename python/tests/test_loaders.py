"""A stateful loader that is put straight into the state goes on as in an unbroken run, or is refused."""

import copy
import itertools
import pickle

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
    mostly_quick,
    noise,
    plain,
    quiet,
    seed_all,
)
from torch.utils.data import DistributedSampler, RandomSampler, SubsetRandomSampler, WeightedRandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

import ckpt
from ckpt._state.data import ranks, watching

pytestmark = quiet
SEVEN = range(7)


class Holder:
    """It hides its loader's state, as torchtitan's does."""

    def __init__(self, loader):
        self.inner = loader

    def state_dict(self):
        return {"hidden": pickle.dumps(self.inner.state_dict())}

    def load_state_dict(self, state):
        self.inner.load_state_dict(pickle.loads(state["hidden"]))


class Wrapper(Holder):
    def __iter__(self):
        yield from self.inner


class Reseeding:
    def set_epoch(self, epoch):
        self.seed = epoch

    def __iter__(self):
        return iter(torch.randperm(7, generator=generator(self.seed)).tolist())


def over(sampler, **options):
    return StatefulDataLoader(Noisy(own=False), 2, sampler=sampler, **options)


LOADERS = {
    "shuffled": lambda: StatefulDataLoader(SEVEN, 2, shuffle=True),
    "own generator": lambda: StatefulDataLoader(SEVEN, 2, shuffle=True, generator=generator()),
    "random": lambda: over(RandomSampler(SEVEN)),
    "random with generator": lambda: over(RandomSampler(SEVEN, generator=generator()), drop_last=True),
    "weighted": lambda: over(WeightedRandomSampler([1] * 7, 7)),
    "unbatched": lambda: StatefulDataLoader(SEVEN, None, sampler=SubsetRandomSampler([1, 3, 5])),
    "distributed": lambda: over(DistributedSampler(SEVEN, 1, 0)),
    "stateful distributed": lambda: over(StatefulDistributedSampler(SEVEN, 1, 0)),
    "reseeding": lambda: over(Reseeding()),
    "lazy": lambda: over(LazySampler()),
    "counting": lambda: over(CountingSampler()),
    "in place": lambda: over(InPlaceSampler()),
    "batch sampler": lambda: StatefulDataLoader(SEVEN, batch_sampler=ShuffledBatches()),
    "stream": lambda: StatefulDataLoader(Stream(), 2),
    "placed stream": lambda: StatefulDataLoader(PlacedStream(is_noisy=True), 2),
    "wrapper": lambda: Wrapper(over(RandomSampler(SEVEN))),
    "holder": lambda: Holder(over(DistributedSampler(SEVEN, 1, 0))),
}
WITH_WORKERS = {
    "workers": lambda: StatefulDataLoader(Noisy(), 2, sampler=RandomSampler(SEVEN), num_workers=2),
    "persistent": lambda: over(RandomSampler(SEVEN), num_workers=1, persistent_workers=True),
    "stream in workers": lambda: StatefulDataLoader(Stream(), 2, num_workers=1),
    "persistent stream": lambda: StatefulDataLoader(Stream(), 2, num_workers=1, persistent_workers=True),
    "placed stream in workers": lambda: StatefulDataLoader(PlacedStream(is_noisy=True), 2, num_workers=1),
    "shuffled stream in workers": lambda: StatefulDataLoader(PlacedStream(shuffles=True), 2, num_workers=1),
}
ALL = LOADERS | WITH_WORKERS


def train(root, make, total, *, roll_back_at=None):
    """Iterates as the guide of release 0860677 taught."""
    seed_all(0)
    data = make()
    loader, state = getattr(data, "inner", data), {"data": data, "seen": []}

    def endless():
        while True:
            for part in (loader.sampler, loader.dataset):
                getattr(part, "set_epoch", int)(steps.epoch)
            yield from data if isinstance(data, Wrapper) else loader
            steps.epoch += 1

    with ckpt.Saver(root) as saver:
        steps, batches = saver.steps(state, total, every=roll_back_at and 2), endless()
        for step in steps:
            state["seen"].append((plain(next(batches)), noise()))
            if step == roll_back_at:
                saver.rollback(state, "step=2", generators=True)
                roll_back_at = None
        batches.close()
    return state["seen"]


@pytest.mark.parametrize("name", mostly_quick(ALL, WITH_WORKERS))
def test_a_chain_of_resumes_gives_the_batches_of_an_unbroken_run(tmp_path, name):
    for stop in (1, 4, 5, 6) if name in WITH_WORKERS else (1, 2, 4, 5, 6, 6):
        train(tmp_path / "broken", ALL[name], stop)
    assert train(tmp_path / "broken", ALL[name], 10) == train(tmp_path / "unbroken", ALL[name], 10)


@pytest.mark.parametrize(
    "name", ["random", "stateful distributed", "stream", "wrapper", "workers", "persistent"]
)
def test_a_loader_that_is_being_read_follows_a_rollback(tmp_path, name):
    assert train(tmp_path / "a", ALL[name], 10, roll_back_at=5) == train(tmp_path / "b", ALL[name], 10)


@pytest.mark.parametrize("name", ["own generator", "random", "stateful distributed", "persistent"])
def test_a_save_between_epochs_loses_none(tmp_path, name):
    def run(root, epochs):
        seed_all(0)
        state = {"data": ALL[name](), "seen": []}
        with ckpt.Saver(root) as saver:
            saver.load(state, generators=True)
            for epoch in range(len(state["seen"]), epochs):
                getattr(state["data"].sampler, "set_epoch", int)(epoch)
                state["seen"].append([plain(batch) for batch in state["data"]])
                saver.save(state, step=epoch)
        return state["seen"]

    run(tmp_path / "broken", 2)
    assert run(tmp_path / "broken", 4) == run(tmp_path / "unbroken", 4)


@pytest.mark.parametrize("name", ["shuffled", "random", "holder", "workers", "placed stream in workers"])
def test_being_in_a_state_changes_no_batch(root, name):
    seed_all(0)
    loader = getattr(data := ALL[name](), "inner", data)
    batches = itertools.chain(loader, loader)
    want = [(plain(next(batches)), noise()) for _ in range(4)]
    assert train(root, ALL[name], 4) == want


@pytest.mark.parametrize("workers", [0, 1])
def test_a_shuffle_from_before_the_first_save_is_kept_or_refused(root, workers):
    def make():
        return StatefulDataLoader(range(20), 2, sampler=RandomSampler(range(20)), num_workers=workers)

    loader, again = make(), make()
    batches = iter(loader)
    next(batches)
    with ckpt.Saver(root) as saver:
        saver.save({"data": loader}, step=1)
        next(batches)
        saver.save({"data": loader}, step=2)
        if workers:
            with pytest.raises(ckpt.IncompatibleError, match="data .* before it was first given to steps"):
                saver.load({"data": again})
        else:
            saver.load({"data": again})
            assert list(map(plain, again)) == list(map(plain, batches))


def test_an_order_that_cannot_be_had_again_is_refused_and_the_loader_goes_on(root):
    weights = torch.ones(50, dtype=torch.double)
    loader = StatefulDataLoader(range(50), 5, sampler=WeightedRandomSampler(weights, 50))
    with ckpt.Saver(root) as saver:
        saver.load({"data": loader})
        next(iter(loader))
        saver.save({"data": loader}, step=1)
        weights[1:] = 0
        batches = iter(loader)
        next(batches)
        with pytest.raises(ckpt.IncompatibleError, match="same order again.*leave it out"):
            saver.load({"data": loader})
    assert list(map(plain, batches)) == [[0] * 5] * 9


def test_a_stream_whose_state_lacks_its_order_is_refused(root):
    def make():
        return StatefulDataLoader(PlacedStream(shuffles=True, is_noisy=True), 2, num_workers=1)

    train(root, make, 2)
    with pytest.raises(ckpt.IncompatibleError, match="state_dict lacks something"):
        train(root, make, 3)


@pytest.mark.parametrize("name", ["shuffled", "placed stream", "wrapper", "lazy", "stream"])
def test_a_checkpoint_without_notes_goes_on_as_torchdata_takes_it(root, name, monkeypatch):
    """Release 0860677 stored only the loader's own state."""
    seed_all(0)
    loader, ours, theirs = ALL[name](), ALL[name](), ALL[name]()
    next(iter(loader))
    with ckpt.Saver(root) as saver:
        with monkeypatch.context() as patch:
            patch.setattr(ranks, "write_notes", lambda *_: None)
            patch.setattr(watching, "watch", lambda _: {})
            saver.save({"data": loader}, step=1)
        seed_all(1)
        theirs.state_dict()
        theirs.load_state_dict(copy.deepcopy(loader.state_dict()))
        if name != "wrapper":
            theirs.state_dict()
        seed_all(1)
        saver.load({"data": ours})
    got = list(map(plain, ours))
    seed_all(1)
    assert got == list(map(plain, theirs)) and len(got) == 3


def test_a_watched_loader_can_be_copied_and_its_state_loads_anywhere(root):
    loader = StatefulDataLoader(PlacedStream(), 2, num_workers=1)
    with ckpt.Saver(root) as saver:
        saver.load({"data": loader})
    twins = [copy.deepcopy(loader), pickle.loads(pickle.dumps(loader))]
    next(iter(loader))
    for twin in twins:
        twin.load_state_dict(loader.state_dict())
        assert list(map(plain, twin)) == [[200, 300], [400, 500], [600]]
