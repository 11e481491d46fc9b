"""On another number of ranks, an epoch neither repeats nor skips an example, or the load is refused."""

import functools
import multiprocessing
import uuid

import pytest
from data_rig import quiet
from torch.utils.data import DataLoader, DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

import ckpt

pytestmark = quiet


def launch(root, size, make, steps):
    """Forks ranks that load, take so many batches, and save. Returns the examples as they were dealt."""
    name, context = uuid.uuid4().hex, multiprocessing.get_context("fork")

    def run(rank, pipe):
        state = {"data": make(size, rank)}
        try:
            with ckpt.Saver(root, ranks=ckpt.Ranks(rank, size, name), timeout=60) as saver:
                saver.load(state)
                batches = iter(getattr(state["data"], "value", state["data"]))
                rows = [next(batches).tolist() for _ in range(steps[rank] if type(steps) is list else steps)]
                saver.save(state, step=1)
        except Exception as error:  # noqa: BLE001 (the test raises it)
            rows = error
        pipe.send(rows)

    pipes = [context.Pipe(duplex=False) for _ in range(size)]
    children = [context.Process(target=run, args=(rank, pipes[rank][1])) for rank in range(size)]
    for child, (_, end) in zip(children, pipes, strict=True):
        child.start()
        end.close()
    results = [pipe.recv() for pipe, _ in pipes]
    for child in children:
        child.join()
    for result in results:
        if isinstance(result, Exception):
            raise result
    return [
        index for row in zip(*results, strict=False) for column in zip(*row, strict=True) for index in column
    ]


def dealt(batch_size, size, rank, *, examples=47, **options):
    data = range(examples)
    return ckpt.Batches(DataLoader(data, batch_size, sampler=DistributedSampler(data, size, rank, **options)))


def order(epoch):
    sampler = DistributedSampler(range(47), 1, 0)
    sampler.set_epoch(epoch)
    return list(sampler)


@pytest.mark.parametrize("drop_last", [False, True])
def test_batches_deals_the_rest_of_an_epoch_anew_each_time(root, drop_last):
    seen = []
    for size, batch_size, steps in [
        (2, 4, 7),
        (3, 2, 2),
        (1, 3, 0),
        (2, 3, 1),
        (2, 1, 1),
        (3, 4, 2),
        (2, 2, 2),
    ]:
        seen += launch(root, size, functools.partial(dealt, batch_size, drop_last=drop_last), steps)
    if drop_last:
        assert seen == order(0)[:46] + order(1)[:46] + order(2)[:8]
    else:
        assert seen == order(0) + order(0)[:1] + order(1) + order(1)[:2] + order(2)[:8]


@pytest.mark.parametrize("sampler", [DistributedSampler, StatefulDistributedSampler])
def test_a_bare_loader_does_too(root, sampler):
    def make(size, rank):
        loader = StatefulDataLoader(range(47), batch_size, sampler=sampler(range(47), size, rank))
        loader.sampler.set_epoch(0 if seen else 3)
        return loader

    seen = []
    for size, batch_size, steps in [(2, 4, 2), (3, 2, 1), (3, 2, 1), (2, 3, 0), (1, 5, 3)]:  # noqa: B007
        seen += launch(root, size, make, steps)
    loader = make(1, 0)
    ckpt.Reader(root).load({"data": loader})
    assert seen + [index for batch in loader for index in batch.tolist()] == order(3)
    loader.sampler.set_epoch(4)
    assert [index for batch in loader for index in batch.tolist()] == order(4)


def shares(size, rank, **options):
    return ckpt.Batches(DataLoader(range(rank, 24, size), 2), **options)


def test_shares_of_the_users_own_are_refused_within_an_epoch(root):
    launch(root, 2, shares, 8)
    with pytest.raises(ckpt.IncompatibleError, match="data .*DistributedSampler.*may_restart_epoch=True"):
        launch(root, 3, shares, 1)
    assert launch(root, 3, functools.partial(shares, may_restart_epoch=True), 4) == list(range(24))
    alone = shares(1, 0)
    ckpt.Reader(root).load({"data": alone})
    assert next(alone).tolist() == [0, 1] and alone.epoch == 2


def test_a_bare_loader_is_refused_although_all_ranks_saved_the_same(root):
    launch(root, 2, lambda size, rank: StatefulDataLoader(range(rank, 24, size), 2), 2)
    alone = StatefulDataLoader(range(24), 2)
    with pytest.raises(ckpt.IncompatibleError, match="data differs .*leave it out.*Replicated"):
        ckpt.Reader(root).load({"data": alone})
    ckpt.Reader(root).load({"data": ckpt.Replicated(alone)})
    assert next(iter(alone)).tolist() == [4, 5]


@pytest.mark.parametrize(
    ("steps", "options", "why"),
    [
        ([2, 2, 3], {}, "unequally far"),
        (2, {"seed": 1}, "its order was"),
        (2, {"examples": 48}, "its order was"),
    ],
)
def test_a_deal_that_cannot_be_followed_is_refused(root, steps, options, why):
    launch(root, 3, functools.partial(dealt, 2), steps)
    with pytest.raises(ckpt.IncompatibleError, match=why):
        launch(root, 2, functools.partial(dealt, 2, **options), 1)
