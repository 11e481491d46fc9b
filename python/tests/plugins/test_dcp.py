"""ckpt.dcp."""

import copy
import fractions
import io
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import jobs
import pytest
import rig
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.checkpoint.state_dict_loader import _load_state_dict_from_keys
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

import ckpt.dcp
from ckpt.dcp import StorageReader, StorageWriter

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.fixture
def saver(root: Path) -> Iterator[ckpt.Saver]:
    with ckpt.Saver(root, keep=ckpt.Keep(last=2)) as opened:
        yield opened


def state_at(step: int) -> dict[str, Any]:
    tensors = {
        "strided": torch.arange(12.0).reshape(3, 4).T + step,
        "half": torch.full((3,), step, dtype=torch.bfloat16),
        "complex": torch.full((2,), step, dtype=torch.complex128),
        "scalar": torch.tensor(step),
        "empty": torch.zeros(0, 3),
    }
    return {
        "model": tensors,
        "plain": {"lr": step / 8, "betas": (0.9, step), "pair": (torch.ones(2) * step,)},
    }


def assert_is_at(state: dict[str, Any], step: int) -> None:
    torch.testing.assert_close(state, state_at(step), rtol=0, atol=0)


def failure_of(call: jobs.Work) -> BaseException:
    with pytest.raises(dcp.CheckpointException) as caught:
        call()
    return next(iter(caught.value.failures.values()))[0]


def test_saves_prunes_and_falls_back(saver: ckpt.Saver, root: Path, caplog: pytest.LogCaptureFixture) -> None:
    reader, state = StorageReader(saver), state_at(0)
    assert not reader.has_checkpoint()
    assert isinstance(failure_of(lambda: dcp.load(state, storage_reader=reader)), ckpt.NoCheckpointError)
    for step in (1, 2):
        dcp.save(state_at(step), storage_writer=StorageWriter(saver, step=step))
    live = state_at(3)
    saving = dcp.async_save(live, storage_writer=StorageWriter(saver, step=3, metrics={"loss": 0.5}))
    live["model"]["half"].zero_()
    saving.result()
    assert rig.stored_steps(root) == [2, 3]
    dcp.load(state, storage_reader=reader)
    assert_is_at(state, 3)
    assert reader.loaded.metrics == {"loss": 0.5}
    assert_is_at(
        _load_state_dict_from_keys(
            {"model", "plain"}, storage_reader=StorageReader(ckpt.Reader(root), number=2)
        ),
        2,
    )

    rig.flip_last_byte(root, 3)
    dcp.load(state, storage_reader=reader)
    assert_is_at(state, 2)
    assert reader.loaded.step == 2 and "damaged" in caplog.text

    state, by_number = state_at(0), StorageReader(saver, number=3)
    assert isinstance(failure_of(lambda: dcp.load(state, storage_reader=by_number)), ckpt.CorruptError)
    assert_is_at(state, 0)


def test_fallback_to_other_keys_is_refused(saver: ckpt.Saver, root: Path) -> None:
    dcp.save({"a": torch.ones(9), "b": torch.ones(9)}, storage_writer=StorageWriter(saver, step=1))
    dcp.save({"a": torch.ones(9)}, storage_writer=StorageWriter(saver, step=2))
    rig.flip_last_byte(root, 2)
    state, planner = (
        {"a": torch.zeros(9), "b": torch.zeros(9)},
        dcp.DefaultLoadPlanner(allow_partial_load=True),
    )
    failure = failure_of(lambda: dcp.load(state, storage_reader=StorageReader(saver), planner=planner))
    assert isinstance(failure, ckpt.IncompatibleError)


def test_keys_that_are_not_loaded_are_named(saver: ckpt.Saver, caplog: pytest.LogCaptureFixture) -> None:
    dcp.save(state_at(1), storage_writer=StorageWriter(saver, step=1))
    dcp.load({"model": state_at(0)["model"]}, storage_reader=StorageReader(saver))
    assert "not loaded" not in caplog.text
    part = {"plain": {"lr": 0.0}}
    dcp.load(part, storage_reader=StorageReader(ckpt.Reader(saver.root)))
    assert part == {"plain": {"lr": 1 / 8}} and "plain.betas, so they are not loaded" in caplog.text


class Holder:
    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


ONES = torch.ones(2)


@pytest.mark.parametrize(
    ("fresh", "trained"),
    [
        ({}, {"data": {"place": 3, "seen": ONES}}),
        ({"best": None}, {"best": ONES}),
        ({"best": 0.5}, {"best": {"loss": ONES, "step": 3}}),
        ({"best": {"loss": torch.zeros(2)}}, {"best": None}),
        ({"queue": []}, {"queue": [ONES, 2 * ONES]}),
        ({"queue": [torch.zeros(2)] * 3}, {"queue": [ONES]}),
        ({"queue": [torch.zeros(2)]}, {"queue": []}),
        ({"seen": torch.zeros(1)}, {"seen": torch.arange(5.0)}),
        ({"counts": {3: 0}}, {"counts": {3: 1, 4: 2, "5": 3}}),
        ({"counts": {}}, {"counts": {7: {8: ONES}}}),
    ],
    ids=str,
)
def test_state_that_training_has_reshaped_loads_and_saves_again(saver, root, fresh, trained):
    dcp.async_save({"app": Holder(trained)}, storage_writer=StorageWriter(saver, step=1)).result()
    for step in (2, 3):
        holder = Holder(copy.deepcopy(fresh))
        dcp.load({"app": holder}, storage_reader=StorageReader(saver))
        assert repr(holder.state) == repr(trained)
        dcp.save({"app": holder}, storage_writer=StorageWriter(saver, step=step))


def test_state_is_not_reshaped_by_a_load_that_fails(saver, root):
    dcp.save({"app": {"queue": [ONES], "best": ONES}}, storage_writer=StorageWriter(saver, step=1))
    load = partial(dcp.load, storage_reader=StorageReader(saver))
    assert "app.new" in str(failure_of(partial(load, {"app": {"new": ONES}})))
    assert "Size mismatch" in str(failure_of(partial(load, {"app": {"best": torch.zeros(3)}})))
    rig.flip_last_byte(root, 1)
    state = {"app": {"queue": [], "best": None}}
    assert isinstance(failure_of(partial(load, state)), ckpt.CorruptError)
    assert state == {"app": {"queue": [], "best": None}}


def train_with_a_late_layer(root, total, layout):
    """The second layer gets its first gradient at step 4."""
    torch.manual_seed(0)
    model = torch.nn.ModuleList([torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)])
    for layer in model if dist.is_initialized() else ():
        fully_shard(layer, mesh=init_device_mesh("cpu", (2,)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3])
    options = StateDictOptions(flatten_optimizer_state_dict=layout == "flat")

    def get_state():
        weights, moments = (
            (model, optimizer) if layout == "plain" else get_state_dict(model, optimizer, options=options)
        )
        return {"model": weights, "optimizer": moments, "scheduler": scheduler}

    with ckpt.Saver(root) as saver:
        reader = StorageReader(saver)
        if reader.has_checkpoint():
            dcp.load(state := get_state(), storage_reader=reader)
            if layout != "plain":
                loaded = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
                set_state_dict(model, optimizer, **loaded, options=options)
        for step in range(reader.loaded.step if reader.loaded else 0, total):
            model[step >= 4](torch.full((1, 4), step + 1.0)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
        dcp.save(get_state(), storage_writer=StorageWriter(saver, step=total))
    return model.state_dict()


def resume_with_a_late_layer(folder, layout):
    resumed = [train_with_a_late_layer(folder / "resumed", total, layout) for total in (2, 3, 6)]
    for name, want in train_with_a_late_layer(folder / "unbroken", 6, layout).items():
        assert torch.equal(resumed[-1][name], want)


@pytest.mark.parametrize("layout", ["by name", "flat", "plain"])
def test_optimizer_resumes_with_just_the_moments_that_it_had(tmp_path, layout):
    resume_with_a_late_layer(tmp_path, layout)


def test_fresh_optimizer_gets_sharded_moments(tmp_path):
    jobs.succeed(partial(resume_with_a_late_layer, tmp_path, "plain"), 2)


class PicklingPlanner(dcp.DefaultSavePlanner):
    def transform_object(self, item: dcp.WriteItem, value: object) -> torch.Tensor | io.BytesIO:
        return super().transform_object(item, value)


@pytest.mark.parametrize("planner", [dcp.DefaultSavePlanner, PicklingPlanner])
def test_pickle_needs_consent(root: Path, planner: type) -> None:
    state = {"options": fractions.Fraction(1, 3)}
    with ckpt.Saver(root) as saver:
        save = partial(dcp.save, state, storage_writer=StorageWriter(saver, step=1), planner=planner())
        assert "allow_pickle" in str(failure_of(save))
    with ckpt.Saver(root, allow_pickle=True) as saver:
        dcp.save(state, storage_writer=StorageWriter(saver, step=1), planner=planner())
    loaded = {"options": None}
    load = partial(dcp.load, loaded, storage_reader=StorageReader(ckpt.Reader(root)))
    assert "allow_pickle" in str(failure_of(load))
    dcp.load(loaded, storage_reader=StorageReader(ckpt.Reader(root, allow_pickle=True)))
    assert loaded == state


def test_checkpoint_id_is_not_ignored(saver: ckpt.Saver) -> None:
    with pytest.raises(ckpt.UsageError, match="number="):
        dcp.load({}, checkpoint_id="step-5", storage_reader=StorageReader(saver))


def sharded_at(step: int, rows: bool) -> dict[str, Any]:
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    spread = {"w": ((7, 5), Shard(0 if rows else 1)), "row": ((1, 5), Shard(0)), "all": ((4,), Replicate())}
    return {
        name: distribute_tensor(torch.arange(torch.Size(shape).numel()).reshape(shape) + step, mesh, [how])
        for name, (shape, how) in spread.items()
    } | {"step": step}


def save_shards(root: Path) -> None:
    with ckpt.Saver(root) as saver:
        for step in (1, 2):
            planner = dcp.DefaultSavePlanner(enable_plan_caching=True)
            dcp.save(sharded_at(step, True), storage_writer=StorageWriter(saver, step=step), planner=planner)

    # Each rank would commit its half as a whole.
    with ckpt.Saver(f"{root}-{dist.get_rank()}", ranks=ckpt.Ranks()) as alone:
        save = partial(dcp.save, sharded_at(3, True), storage_writer=StorageWriter(alone, step=3))
        assert isinstance(failure_of(save), ckpt.UsageError)
        assert not ckpt.Reader(alone.root).list()


def load_shards(root: Path, step: int, rows: bool) -> None:
    with ckpt.Saver(root) as saver:
        for source in (ckpt.Reader(root), saver):
            state, reader = sharded_at(0, rows), StorageReader(source)
            dcp.load(state, storage_reader=reader)
            assert state.pop("step") == reader.loaded.step == step
            for name, tensor in state.items():
                assert torch.equal(tensor.to_local(), sharded_at(step, rows)[name].to_local())


def test_resharding_and_damage_that_one_rank_meets(root: Path) -> None:
    jobs.succeed(partial(save_shards, root), 2)
    jobs.succeed(partial(load_shards, root, 2, False), 3)
    whole = {"w": torch.zeros(7, 5, dtype=torch.int64)}
    dcp.load(whole, storage_reader=StorageReader(ckpt.Reader(root)))
    assert whole["w"].flatten().tolist() == list(range(2, 37))
    rig.flip_last_byte(root, 2)
    jobs.succeed(partial(load_shards, root, 1, True), 2)


def load_selected(root: Path, selector: str, step: int) -> None:
    reader = StorageReader(ckpt.Reader(root), number=selector)
    dcp.load(sharded_at(0, True), storage_reader=reader)
    assert reader.loaded.step == step


def test_ranks_select_together_and_skip_what_is_abandoned(root: Path) -> None:
    jobs.succeed(partial(save_shards, root), 2)
    jobs.succeed(partial(load_selected, root, "step=1", 1), 2)
    ckpt.rollback(root, 1)
    jobs.succeed(partial(load_shards, root, 1, True), 2)


def test_killed_example_ends_as_an_unbroken_one(tmp_path: Path, root: Path) -> None:
    want, got = tmp_path / "want", tmp_path / "got"
    jobs.succeed(partial(jobs.run_example, "dcp", want, tmp_path / "unbroken"), 2)
    jobs.kill_at_random(partial(jobs.run_example, "dcp", got, root), root, 2, kills=2, steps=(21, 35))
    jobs.assert_same_weights(got, want)
    assert rig.stored_steps(root) == [80, 90, 100]
