"""ckpt.accelerate."""

import gc
import itertools
import math
import os
import random
import signal
from functools import partial

import accelerate
import jobs
import pytest
import rig
import torch
import torch.distributed as dist
from accelerate import Accelerator, DataLoaderConfiguration, DistributedType
from accelerate.utils import GradientAccumulationPlugin
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.utils.data import DataLoader, Dataset, IterableDataset

import ckpt.accelerate

pytestmark = pytest.mark.filterwarnings("ignore")


def example(index):
    return torch.arange(4.0).add(index).sin()


class Noisy(Dataset):
    """Its size leaves a last batch that does not divide among two ranks."""

    loaded = 0

    def __len__(self):
        return 19

    def __getitem__(self, index):
        Noisy.loaded += 1
        return example(index) + 0.1 * torch.randn(4)


class Stream(IterableDataset):
    def __iter__(self):
        return (example(index) + random.random() for index in random.sample(range(19), 19))


class StatefulStream(IterableDataset):
    index, scale = 0, 1.0

    def __iter__(self):
        while self.index < 19:
            self.index += 1
            yield example(self.index) * self.scale
        self.index = 0

    def state_dict(self):
        return {"index": self.index, "scale": self.scale}

    def load_state_dict(self, state):
        vars(self).update(state)


class Centered(torch.nn.Module):
    """Its output depends on a buffer, which differs among the ranks within an accumulation."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(4))

    def forward(self, features):
        self.mean.lerp_(features.detach().float().mean(0), 0.5)
        return features - self.mean.to(features.dtype, copy=True)


class Average:
    def __init__(self, size=4):
        self.value = torch.zeros(size)

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


STATEFUL = {"use_stateful_dataloader": True}
LOADERS = {
    "shuffled": (Noisy, {"shuffle": True}, {}),
    "seedable": (Noisy, {"shuffle": True}, {"use_seedable_sampler": True}),
    "stateful": (Noisy, {"shuffle": True}, STATEFUL),
    "dispatched": (Noisy, {"shuffle": True}, {"dispatch_batches": True}),
    "split": (Noisy, {"shuffle": True}, {"split_batches": True}),
    "stream": (Stream, {}, {}),
    "split stream": (Stream, {}, {"split_batches": True}),
    "sharded stream": (Stream, {}, {"dispatch_batches": False}),
    "stream with a state": (StatefulStream, {}, {}),
    "stateful stream": (StatefulStream, {}, STATEFUL),
    "workers": (Noisy, {"shuffle": True, "num_workers": 2, "persistent_workers": True}, {}),
    "stateful workers": (StatefulStream, {"num_workers": 1}, STATEFUL),
}


def forget_accelerators():
    """Accelerate keeps its settings for the whole process."""
    accelerate.state.GradientState._reset_state()
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture(autouse=True)
def _leave_no_accelerator():
    yield
    forget_accelerators()


def new_accelerator(**options):
    forget_accelerators()
    return Accelerator(cpu=True, **options)


def turn_on_fsdp(accelerator, version=2, **options):
    """Accelerate does this itself only on GPUs, though the code that follows runs on CPUs too."""
    accelerator.state.distributed_type = accelerate.PartialState().distributed_type = DistributedType.FSDP
    accelerator.state.fsdp_plugin = accelerate.FullyShardedDataParallelPlugin(
        fsdp_version=version, sync_module_states=False, **options
    )


class Run:
    def __init__(self, loader="shuffled", *, length=3, fsdp=None, scales=False, seed=0, **accumulation):
        dataset, options, configuration = LOADERS[loader]
        self.accelerator = accelerator = new_accelerator(
            dataloader_config=DataLoaderConfiguration(**configuration),
            gradient_accumulation_plugin=GradientAccumulationPlugin(num_steps=length, **accumulation),
        )
        if fsdp is not None:
            turn_on_fsdp(accelerator, **fsdp)
        if scales:  # it overflows at first, and grows often
            accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127, growth_interval=2)
        accelerate.utils.set_seed(seed)
        layers = Centered(), torch.nn.Linear(4, 4), torch.nn.Dropout(0.2), torch.nn.Linear(4, 1)
        model, self.dataset, self.average = torch.nn.Sequential(*layers), dataset(), Average()
        optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        loaders = DataLoader(self.dataset, 2, **options), DataLoader(Noisy(), 4, shuffle=True)
        self.model, self.optimizer, self.scheduler, self.loader, self.held_out = accelerator.prepare(
            model, optimizer, scheduler, *loaders
        )
        accelerator.register_for_checkpointing(self.average, self.scheduler)
        self.state, self.seen = ckpt.accelerate.state(accelerator), {}

    def train(self, step, batch):
        accelerator = self.accelerator
        with accelerator.accumulate(self.model):
            accelerator.backward(100 * (self.model(batch) - 1).square().mean())
            self.optimizer.step()
            self.scheduler.step()
            self.optimizer.zero_grad(set_to_none=True)
        self.average.value = 0.9 * self.average.value + batch.mean(0)  # each rank has its own
        gradients = accelerator.gradient_state
        self.seen[step] = batch.tolist(), gradients.sync_gradients, gradients.remainder, self.loader.iteration

    def end_epoch(self):
        self.average.value = self.average.value + next(iter(self.held_out)).sum()
        if isinstance(self.dataset, StatefulStream):
            self.dataset.scale *= 2

    def result(self):
        weights = {name: getattr(p, "_local_tensor", p).tolist() for name, p in self.model.named_parameters()}
        return weights, self.average.value.tolist(), self.scheduler.get_last_lr()


class Crash(Exception):
    pass


def with_batches(run, saver, crash_at, **options):
    data = ckpt.Batches(run.loader)
    for step in saver.steps(run.state | {"data": data}, 24, every=crash_at, **options):
        if step == crash_at:
            raise Crash
        run.train(step, next(data))
        assert data.epoch == run.loader.iteration


def with_zip(run, saver, crash_at, **options):
    def batches():
        while True:
            yield from run.loader
            run.end_epoch()

    for step, batch in zip(saver.steps(run.state, 24, every=crash_at, **options), batches(), strict=False):
        if step == crash_at:
            raise Crash
        run.train(step, batch)


def with_own_loop(run, saver, crash_at):
    """An even step that ends an epoch is saved after the epoch's loop, and all others within it."""
    loaded = saver.load(run.state, generators=True)
    step = loaded.step if loaded else 0

    def save_and_crash():
        saver.save(ckpt.accelerate.state(run.accelerator), step=step)
        raise Crash

    for _ in range(run.loader.iteration, 3):
        for batch in run.loader:
            run.train(step, batch)
            step += 1
            if step == crash_at and (step % 2 or not run.loader.end_of_dataloader):
                save_and_crash()
        run.end_epoch()
        if step == crash_at:
            save_and_crash()


def resumes_exactly(folder, loop, *args, crashes=(1, 3, 5, 9, 10, 11), **options):
    """An epoch has 10 batches on one rank, and 5 on two."""
    want, seen = Run(*args, **options), {}
    with ckpt.Saver(folder / "unbroken") as saver:
        loop(want, saver, None)
    for crash_at in crashes:
        run = Run(*args, **options)
        with pytest.raises(Crash), ckpt.Saver(folder / "broken") as saver:
            loop(run, saver, crash_at)
        assert not seen.keys() & run.seen.keys()
        seen |= run.seen
    got = Run(*args, **options)
    with ckpt.Saver(folder / "broken") as saver:
        loop(got, saver, None)
    assert min(got.seen) == crashes[-1]
    assert seen | got.seen == want.seen
    assert got.result() == want.result()


LOOPS = [with_batches, with_zip, with_own_loop]
QUICK = {("shuffled", with_batches), ("stateful", with_zip), ("stateful stream", with_own_loop)}


@pytest.mark.parametrize(
    ("loader", "loop"),
    [
        pytest.param(*case, marks=[] if case in QUICK else [pytest.mark.long])
        for case in itertools.product(LOADERS, LOOPS)
    ],
)
def test_resumes_exactly(tmp_path, loader, loop):
    resumes_exactly(tmp_path, loop, loader)
    if "workers" in loader:
        gc.collect()  # which ends them


def test_resumes_exactly_from_memory(tmp_path):
    def in_memory(run, _, crash_at):
        data = ckpt.Batches(run.loader)
        with ckpt.Saver(tmp_path / f"crashes-{bool(crash_at or has_crashed)}", memory_dir=tmp_path) as saver:
            for step in saver.steps(run.state | {"data": data}, 24, memory_every=1, background=False):
                if step == crash_at:
                    has_crashed.append(step)
                    raise Crash
                run.train(step, next(data))

    has_crashed = []
    resumes_exactly(tmp_path, in_memory, "shuffled", crashes=(3, 10, 11))


def test_the_scaler_resumes(tmp_path):
    resumes_exactly(tmp_path, with_batches, scales=True, crashes=(3, 14, 20))


def each_resumes_exactly(folder, loaders, loop, crashes=(2, 4, 5, 10)):
    for loader in loaders:
        resumes_exactly(folder / loader, loop, loader, crashes=crashes)


def test_resumes_exactly_under_ddp(tmp_path):
    jobs.succeed(partial(each_resumes_exactly, tmp_path, ["dispatched"], with_zip, (2, 5)), 2)


@pytest.mark.long
@pytest.mark.parametrize(
    ("loop", "size", "loaders"),
    [
        (with_own_loop, 2, ["seedable", "stateful", "split", "split stream", "workers"]),
        (with_zip, 2, ["shuffled", "stream", "sharded stream", "stream with a state", "stateful stream"]),
        (with_batches, 3, ["dispatched"]),
    ],
)
def test_other_loaders_resume_exactly_under_ddp(tmp_path, loop, size, loaders):
    jobs.succeed(partial(each_resumes_exactly, tmp_path, loaders, loop), size)


def shard(folder, options):
    resumes_exactly(folder, with_batches, crashes=(1, 2, 5, 8), **options)
    assert hasattr(next(Run(**options).model.parameters()), "placements")
    heal(folder / "heal", with_zip, **options)


BF16_SUMMED_IN_FLOAT32 = MixedPrecisionPolicy(torch.bfloat16, torch.float32)


@pytest.mark.long
@pytest.mark.parametrize(
    "options",
    [
        {"fsdp": {}},
        {"fsdp": {}, "sync_each_batch": True},
        {"fsdp": {"mixed_precision_policy": BF16_SUMMED_IN_FLOAT32}},
    ],
)
def test_a_sharded_model_resumes_exactly(tmp_path, options):
    jobs.succeed(partial(shard, tmp_path, options), 2)


def test_the_first_epoch_has_the_order_of_a_run_without_ckpt():
    def order(is_followed):
        accelerator = new_accelerator()
        torch.manual_seed(0)
        loader = accelerator.prepare(DataLoader(range(9), 2, shuffle=True))
        if is_followed:
            ckpt.accelerate.state(accelerator)
        assert isinstance(loader, DataLoader) and len(loader) == 5
        return [(batch.tolist(), loader.end_of_dataloader) for batch in loader]

    assert order(True) == order(False)


def read_with_other_seeds():
    accelerator = new_accelerator()
    torch.manual_seed(dist.get_rank())
    loader = accelerator.prepare(DataLoader(range(11), 2, shuffle=True))
    ckpt.accelerate.state(accelerator)
    epochs = [
        torch.cat([accelerator.gather_for_metrics(batch) for batch in loader]).tolist() for _ in range(3)
    ]
    assert [sorted(order) for order in epochs] == 3 * [list(range(11))]
    assert len(set(map(tuple, epochs))) == 3


def test_ranks_with_other_seeds_still_share_out_each_epoch():
    jobs.succeed(read_with_other_seeds, 2)


def test_workers_end_with_their_epoch():
    accelerator = new_accelerator()
    loader = accelerator.prepare(DataLoader(range(4), num_workers=1, collate_fn=lambda _: os.getpid()))
    ckpt.accelerate.state(accelerator)
    (worker,) = set(loader)
    assert not rig.is_running(worker)


def test_a_resume_loads_no_earlier_examples_and_needs_no_seed(root):
    first = Run("seedable")
    with pytest.raises(Crash), ckpt.Saver(root) as saver:
        with_batches(first, saver, 8)
    want = Run("seedable")
    with ckpt.Saver(root) as saver:
        saver.load(want.state)
        run, Noisy.loaded = Run("seedable", seed=1), 0
        saver.load(run.state)
    assert Noisy.loaded == 2
    assert [batch.tolist() for batch in run.loader] == [batch.tolist() for batch in want.loader]


def save_replicas(root):
    run = Run(length=1)
    teacher = run.accelerator.prepare_model(torch.nn.Linear(4, 4).requires_grad_(False), evaluation_mode=True)
    run.accelerator.register_for_checkpointing(Average())
    run.train(0, next(iter(run.loader)))
    state = ckpt.accelerate.state(run.accelerator)
    assert state["model_1"] is teacher
    with ckpt.Saver(root) as saver:
        saver.save(state, step=1)
        saver.save({"model": run.model, "optimizer": run.optimizer}, step=2)


def test_what_is_replicated_is_stored_once(root):
    jobs.succeed(partial(save_replicas, root), 2)
    names = rig.stored_names(root, 1)
    assert {"model.1.weight", "model_1.weight", "registered_1.value"} <= set(names)
    assert [name for name in names if name.startswith("rank-")] == [
        "rank-00000/registered.value",
        "rank-00001/registered.value",
    ]
    assert not [name for name in rig.stored_names(root, 2) if name.startswith("rank-")]


def poison(run, at, value):
    train, left = run.train, [value]

    def poisoned(step, batch):
        train(step, batch)
        if step == at and left and (not dist.is_initialized() or dist.get_rank() == 0):
            weight = next(run.model.parameters()).data
            getattr(weight, "_local_tensor", weight).add_(left.pop())

    run.train = poisoned


def heal(folder, loop, **options):
    want, attempts = Run("dispatched", **options), []
    with ckpt.Saver(folder / "unbroken") as saver:
        loop(want, saver, None)
    poison(got := Run("dispatched", **options), 12, math.nan)
    with ckpt.Saver(folder / "healed") as saver:
        saver.steps = partial(every_fourth, saver.steps)
        loop(got, saver, None, on_diverged=attempts.append)
    assert attempts == [1] and (got.seen, got.result()) == (want.seen, want.result())
    poison(run := Run(**options), 12, math.nan)
    with pytest.raises(ckpt.DivergedError, match="healthy step is 12"), ckpt.Saver(folder / "stop") as saver:
        saver.steps = partial(every_fourth, saver.steps)
        loop(run, saver, None)


def every_fourth(steps, *args, **options):
    return steps(*args, **options | {"every": 4})


@pytest.mark.parametrize("loop", [with_batches, with_zip])
@pytest.mark.parametrize("size", [1, pytest.param(2, marks=pytest.mark.long)])
def test_a_run_that_diverges_stops_or_heals(tmp_path, loop, size):
    jobs.succeed(partial(heal, tmp_path, loop), size)


def drift(root):
    poison(run := Run(), 23, 1000.0)
    with ckpt.Saver(root) as saver:
        with_batches(run, saver, None)


@pytest.mark.long
def test_a_replica_that_drifts_is_outvoted(root):
    jobs.succeed(partial(drift, root), 3)
    assert "model.1.weight differs on rank 0" in ckpt.Reader(root).list()[-1].unhealthy
    assert ckpt.Reader(root).read("model.1.weight").max() < 500


def save_on_two_ranks(root):
    run = Run(length=1)
    del run.state["registered"]
    with ckpt.Saver(root) as saver:
        for step, batch in enumerate(run.loader):
            run.train(step, batch)
            if step in (2, 4):
                saver.save(run.state, step=step)


@pytest.mark.long
def test_another_number_of_ranks_goes_on_only_between_epochs(root):
    jobs.succeed(partial(save_on_two_ranks, root), 2)
    run = Run(length=2)
    del run.state["registered"]
    ckpt.Reader(root).load(run.state, number=2)
    assert (run.loader.iteration, run.accelerator.step, len(list(run.loader))) == (1, 0, 10)
    with pytest.raises(ckpt.IncompatibleError, match=r"state may_restart_epoch=True"):
        ckpt.Reader(root).load(run.state, number=1)
    ckpt.accelerate.state(run.accelerator, may_restart_epoch=True)
    ckpt.Reader(root).load(run.state, number=1)
    assert (run.loader.iteration, len(list(run.loader))) == (0, 10)


def test_an_accumulation_cannot_change_its_length_halfway(root):
    with pytest.raises(Crash), ckpt.Saver(root) as saver:
        with_zip(Run(), saver, 2)
    with pytest.raises(ckpt.IncompatibleError, match="keep gradient_accumulation_steps=3"):
        ckpt.Reader(root).load(Run(length=2).state)


@pytest.mark.parametrize("way", ["DEEPSPEED", "MEGATRON_LM", "FSDP"])
def test_what_would_be_stored_in_part_is_refused(way):
    accelerator = Run().accelerator
    turn_on_fsdp(accelerator, version=1)
    accelerator.state.distributed_type = DistributedType[way]
    with pytest.raises(ckpt.UsageError, match=r"save_state in a folder of a ckpt\.Store"):
        ckpt.accelerate.state(accelerator)


def test_mistakes_are_refused_by_the_end_of_the_first_step(root, monkeypatch):
    def refused(match, work):
        run = Run()
        with pytest.raises(ckpt.UsageError, match=match), ckpt.Saver(root) as saver:
            work(run, saver)
        assert len(run.seen) <= 1 and not rig.stored_steps(root)

    def batch_first(run, saver):
        for batch, step in zip(run.loader, saver.steps(run.state, 5), strict=False):
            run.train(step, batch)

    def skipping(run, saver):
        copy = accelerate.skip_first_batches(run.loader, 0)
        for step, batch in zip(saver.steps(run.state, 5), copy, strict=False):
            run.train(step, batch)

    def late(run, saver):
        run.accelerator.prepare(DataLoader(Noisy()))
        saver.load(run.state)

    def within_the_loop(run, saver):
        for _ in run.accelerator.prepare(DataLoader(Noisy())):
            ckpt.accelerate.state(run.accelerator)

    def twice_at_once(run, saver):
        list(zip(run.loader, run.loader, strict=False))

    def without_the_loader(run, saver):
        saver.save({"data": ckpt.Batches(run.loader)}, step=1)

    def hooked(run, saver):
        run.accelerator.register_save_state_pre_hook(print)
        ckpt.accelerate.state(run.accelerator)

    def too_old(run, saver):
        monkeypatch.setattr(accelerate, "__version__", "1.9.0")
        ckpt.accelerate.state(run.accelerator)

    refused("taken before the first step", batch_first)
    refused("skip_first_batches", skipping)
    refused("loader_2 was prepared or registered after", late)
    refused("a loop over loader_2 has begun", within_the_loop)
    refused("two loops read loader at once", twice_at_once)
    refused("keep that loader's key", without_the_loader)
    refused("hooks for save_state", hooked)
    refused("prepared nothing", lambda *_: ckpt.accelerate.state(new_accelerator()))
    refused("accelerate 1.10 or newer", too_old)


@pytest.mark.parametrize("size", [1, pytest.param(2, marks=pytest.mark.long)])
def test_killed_example_ends_as_an_unbroken_one(tmp_path, root, size):
    want, got = tmp_path / "want", tmp_path / "got"
    jobs.succeed(partial(jobs.run_example, "accelerate", want, tmp_path / "unbroken", "--cpu"), size)
    example = partial(jobs.run_example, "accelerate", got, root, "--cpu")
    assert jobs.run(example, size, before=jobs.Signal(signal.SIGTERM, 3, rank=size - 1)) == [75] * size
    assert rig.stored_steps(root) == [7, 9]
    jobs.kill_at_random(example, root, size, kills=2, steps=(8, 25))
    jobs.assert_same_weights(got, want)
