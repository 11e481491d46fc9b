"""ckpt.Batches gives the batches of an unbroken run, or refuses."""

import copy
import itertools
import json
import multiprocessing
import os
import random
import signal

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
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    Subset,
    WeightedRandomSampler,
    get_worker_info,
)
from torchdata import nodes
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


class Miscounting:
    """After a resume it counts from 0 again."""

    count = start = 0

    def __iter__(self):
        start, self.start, self.count = self.start, 0, 0
        for item in range(start, 5):
            self.count += 1
            yield item

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.start = state["count"]


class Placeless(list):
    def state_dict(self):
        return {"rows": len(self)}

    def load_state_dict(self, state):
        assert state == self.state_dict()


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
    "nodes": lambda: nodes.Loader(nodes.Batcher(nodes.SamplerWrapper(DistributedSampler(SEVEN, 1, 0)), 2)),
    "miscounting": Miscounting,
    "placeless": lambda: Placeless([1, 2, 3]),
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


@pytest.mark.parametrize("name", mostly_quick(ALL, WITH_WORKERS))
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


@pytest.mark.parametrize("name", mostly_quick(LOADERS | WITH_WORKERS, WITH_WORKERS))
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


@pytest.mark.parametrize("own", [False, True])
@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_the_order_is_the_loaders_own(own, options):
    def make():
        seed_all(0)
        return DataLoader(SEVEN, 2, shuffle=True, generator=generator() if own else None, **options)

    loader = make()
    want = [(batch.tolist(), epoch) for epoch in range(3) for batch in loader]
    assert take(ckpt.Batches(make()), 12) == want


def test_epochs_ranks_and_the_trainer_get_different_noise():
    class Draws:
        def __iter__(self):
            return (torch.rand(1).item() for _ in range(3))

    seed_all(0)
    sources = [
        ckpt.Batches(Draws()),
        ckpt.Batches(DataLoader([0, 1, 2], collate_fn=lambda _: torch.rand(1).item())),
        ckpt.Batches(DataLoader(range(6), sampler=[3, 4, 5], collate_fn=lambda _: torch.rand(1).item())),
    ]
    drawn = [value for _ in range(9) for value in (*map(next, sources), torch.rand(1).item())]
    assert len(set(drawn)) == len(drawn)


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_every_part_hears_of_each_epoch(options):
    class Told:
        epoch = None

        def set_epoch(self, epoch):
            self.epoch = epoch

        def __iter__(self):
            yield self.epoch

        def __getitem__(self, index):
            assert not options or get_worker_info().dataset.dataset is self
            return 10 * self.epoch + index

    class Loader(Told, DataLoader):
        __iter__ = DataLoader.__iter__

    loader = Loader(Subset(Told(), range(3)), batch_sampler=BatchSampler(Told(), 1, False), **options)
    assert take(ckpt.Batches(loader), 3) == [([0], 0), ([11], 1), ([22], 2)]
    assert loader.epoch == 2


def test_what_is_passed_over_is_not_loaded():
    want, data = take(fresh("shuffled"), 12), fresh("shuffled")
    data.skip(6)
    state, loader = data.state_dict(), LOADERS["shuffled"]()
    data = ckpt.Batches(loader)
    data.load_state_dict(state)
    data.skip(4)
    assert loader.dataset.loaded == []
    assert take(data, 1) == want[10:11] and len(loader.dataset.loaded) == 2


@pytest.mark.parametrize("name", ["placed stream", "placed noisy stream", "placed shuffled stream"])
def test_a_stream_with_state_is_not_read_again(name):
    data, loader = fresh(name), LOADERS[name]()
    data.skip(2)
    again = ckpt.Batches(loader)
    again.load_state_dict(data.state_dict())
    assert take(again, 1) == take(data, 1) and len(loader.dataset.loaded) == 2


@pytest.mark.parametrize("name", ["persistent", "stream", "generator"])
def test_skip_passes_over_the_same_batches(name):
    want, data = take(fresh(name), 9), fresh(name)
    next(data)
    data.skip(5)
    assert take(data, 3) == want[6:]


def test_the_batch_size_and_the_workers_may_change():
    def make(batch_size, **options):
        return ckpt.Batches(DataLoader(Noisy(), batch_size, shuffle=True, **options))

    data, in_workers, larger = make(2), make(2, num_workers=1), make(3)
    next(data)
    for other in (in_workers, larger):
        other.load_state_dict(data.state_dict())
    rest = take(data, 3)
    assert take(in_workers, 3) == rest
    indices = [[round(value / 100) for batch, _ in got for value in batch] for got in (rest, take(larger, 2))]
    assert indices[0] == indices[1]


@pytest.mark.long
@pytest.mark.parametrize("loader", [DataLoader, StatefulDataLoader])
def test_spawned_workers_give_what_forked_ones_do(loader):
    def run(context):
        seed_all(0)
        dataset = Noisy() if loader is DataLoader else PlacedStream(is_noisy=True)
        return take(ckpt.Batches(persistent(dataset, loader, multiprocessing_context=context)), 6)

    assert run("spawn") == run("fork")


@pytest.mark.long
@pytest.mark.parametrize("is_stateful", [False, True])
@pytest.mark.parametrize("is_seedable", [False, True])
def test_a_loader_that_accelerate_has_prepared_keeps_its_order(is_stateful, is_seedable):
    accelerate = pytest.importorskip("accelerate")
    accelerate.PartialState(cpu=True)

    def make():
        seed_all(0)
        options = {"use_stateful_dataloader": is_stateful, "use_seedable_sampler": is_seedable}
        loader = DataLoader(range(16), 2, shuffle=True)
        return ckpt.Batches(accelerate.data_loader.prepare_data_loader(loader, None, 2, 1, **options))

    want, got, data = take(make(), 10), [], make()
    for count in (2, 2, 2, 1, 1, 2):
        got += take(data, count)
        state, data = copy.deepcopy(data.state_dict()), make()
        data.load_state_dict(state)
    assert got == want


def test_a_sampler_that_the_trainer_steers_goes_on_by_its_own_state():
    class Steered:
        def __init__(self):
            self.weights = torch.ones(7)

        def __iter__(self):
            while True:
                yield torch.multinomial(self.weights, 1).item()

        def state_dict(self):
            return {"weights": self.weights}

        def load_state_dict(self, state):
            self.weights = state["weights"]

    def run(data, sampler):
        for _ in range(6):
            sampler.weights[batch := next(data)] /= 8
            yield batch.tolist()

    jobs = [(ckpt.Batches(DataLoader(SEVEN, 2, sampler=each)), each) for each in (Steered(), Steered())]
    list(run(*jobs[0]))
    jobs[1][0].load_state_dict(copy.deepcopy(jobs[0][0].state_dict()))
    assert list(run(*jobs[1])) == list(run(*jobs[0]))


@pytest.mark.parametrize(
    "make",
    [
        lambda rows: rows,
        lambda rows: DataLoader(range(9), sampler=rows),
        lambda rows: [{"x": torch.full((5000,), row)} for row in rows],
        lambda rows: [torch.full((2, 3), row).t().numpy() for row in rows],
    ],
)
def test_other_data_is_refused_unless_the_epoch_may_restart(saver, make):
    data, rows = ckpt.Batches(make([0, 1, 2, 3])), [0, 8, 2, 3]
    data.skip(7)
    saver.save({"data": data}, step=7)
    want, data = take(ckpt.Batches(make(rows)), 2), ckpt.Batches(make(rows))
    next(data)
    with pytest.raises(ckpt.IncompatibleError, match="data .*has changed.*may_restart_epoch=True"):
        saver.load({"data": data})
    assert repr(take(data, 1)) == repr(want[1:])
    data = ckpt.Batches(make(rows), may_restart_epoch=True)
    saver.load({"data": data})
    assert repr(take(data, 1)) == repr([(want[0][0], 1)])


def test_a_generator_cannot_go_back_and_goes_on(saver):
    data = ckpt.Batches(number for number in range(4))
    data.skip(1)
    saver.save({"data": data}, step=1)
    data.skip(2)
    with pytest.raises(ckpt.IncompatibleError, match="cannot go back"):
        saver.load({"data": data})
    assert next(data) == 3
    with pytest.raises(ckpt.UsageError, match="has ended"):
        next(data)


@pytest.mark.parametrize("name", ["own generator", "counting sampler", "placed stream", "torchdata"])
def test_it_goes_back_to_before_its_first_batch(name):
    data = fresh(name)
    state, trainers = data.state_dict(), torch.get_rng_state()
    want = take(data, 6)
    data.load_state_dict(state)
    seed_all(0)
    torch.set_rng_state(trainers)
    assert take(data, 6) == want


@pytest.mark.parametrize("wrap", [lambda loader: loader, lambda loader: iter(loader)])
def test_a_bad_example_costs_one_batch(wrap):
    def make():
        return ckpt.Batches(wrap(DataLoader(range(4), collate_fn=lambda rows: 1 / (rows[0] - 1))))

    data, again = make(), make()
    next(data)
    with pytest.raises(ZeroDivisionError):
        next(data)
    again.load_state_dict(data.state_dict())
    assert next(data) == next(again) == 1


def test_a_stateful_loader_whose_data_is_not_repeatable_goes_by_its_state():
    class Unrepeatable(Wrapping):
        def __iter__(self):
            return ((place, os.urandom(8)) for _, place in super().__iter__())

    data = ckpt.Batches(Unrepeatable())
    for place in range(3):
        assert next(data)[0] == place
        state, data = data.state_dict(), ckpt.Batches(Unrepeatable())
        data.load_state_dict(state)


def test_bad_input_is_refused(saver):
    for empty in ([], DataLoader([]), DataLoader([1], 2, drop_last=True), iter(())):
        with pytest.raises(ckpt.UsageError, match="no batches in epoch 0"):
            next(ckpt.Batches(empty))
    with pytest.raises(ckpt.UsageError, match="not a function"):
        ckpt.Batches(noise)
    with pytest.raises(ckpt.UsageError, match="backward"):
        ckpt.Batches([1]).skip(-1)
    loader = StatefulDataLoader(SEVEN)
    saver.save({"bare": loader, "wrapped": ckpt.Batches(loader)}, step=1)
    with pytest.raises(ckpt.IncompatibleError, match="not saved from a Batches"):
        saver.load({"bare": ckpt.Batches(loader)})
    with pytest.raises(ckpt.IncompatibleError, match="wrapped is a ckpt.Batches in the checkpoint"):
        saver.load({"wrapped": loader})


def test_the_state_does_not_grow_with_the_sampler():
    def size(examples):
        data = ckpt.Batches(DataLoader(range(examples), 2, shuffle=True))
        next(data)
        return len(json.dumps(data.state_dict()))

    assert size(100_000) < size(10) + 1000


def test_a_killed_trainer_ends_as_an_unbroken_one(tmp_path):
    def train(root, die_at=None):
        seed_all(0)
        state = {"data": ckpt.Batches(DataLoader(Noisy(), 2, shuffle=True)), "sum": 0.0}
        with ckpt.Saver(root) as saver:
            for step in saver.steps(state, 12, every=2, background=False):
                state["sum"] = state["sum"] / 2 + next(state["data"]).sum().item() + noise()
                if step == die_at:
                    os.kill(os.getpid(), signal.SIGKILL)
        return state["sum"]

    for step in (3, 4, 7):
        child = multiprocessing.get_context("fork").Process(target=train, args=(tmp_path / "broken", step))
        child.start()
        child.join()
        assert child.exitcode == -signal.SIGKILL
    assert train(tmp_path / "broken") == train(tmp_path / "unbroken")
