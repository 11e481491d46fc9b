"""The plug-ins, when weights diverge and when a replica drifts."""

import math
from functools import partial

import jobs
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from test_schedule import fit_lightning, train_transformers
from test_transformers import make_trainer
from torch.optim.optimizer import register_optimizer_step_post_hook

import ckpt

LOOPS = [fit_lightning, train_transformers]


def after_step(count, act):
    """Calls act with a weight and its state. Returns a list that gains that weight at each step."""
    seen = []

    def hook(optimizer, *_):
        weight = optimizer.param_groups[0]["params"][-1]
        seen.append(weight.data)
        if len(seen) == count:
            act(weight.data, optimizer.state[weight])

    register_optimizer_step_post_hook(hook)
    return seen


def diverge(loop, root):
    after_step(5, lambda weight, _: weight.fill_(math.nan))
    with pytest.raises(ckpt.DivergedError, match="the last healthy step is 4"):
        loop(root, 20, 2, keep=ckpt.Keep(last=1))


def overflow_a_moment(loop, root):
    after_step(5, lambda _, state: state["exp_avg_sq"].view(-1)[0].fill_(math.inf))
    with pytest.raises(ckpt.DivergedError, match=r"exp_avg_sq .* the last healthy step is 4"):
        loop(root, 20, 2, keep=ckpt.Keep(last=1))


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize(("job", "size"), [(diverge, 2), (overflow_a_moment, 1)])
def test_a_loop_stops_on_all_ranks_and_falls_back(root, loop, job, size):
    jobs.succeed(partial(job, loop, root), size)
    jobs.succeed(partial(loop, root, 10, 2, keep=ckpt.Keep(last=1)), size)
    assert [(c.step, c.diverged) for c in ckpt.Reader(root).list()] == [(4, False), (6, True), (10, False)]


def drift_on_the_first_rank(loop, root):
    weights = after_step(2, lambda weight, _: weight.add_(1000 * (dist.get_rank() == 0)))
    loop(root, 2, 2)
    assert (weights[-1].max() > 500) == (dist.get_rank() == 0), "a save must not change the training"


def resume_without_the_drift(loop, root):
    weights = after_step(0, None)
    loop(root, 3, 1)
    assert [weight.max() < 500 for weight in weights] == [True]


@pytest.mark.parametrize("loop", LOOPS)
def test_the_majority_is_stored(root, loop):
    jobs.succeed(partial(drift_on_the_first_rank, loop, root), 3)
    assert "differs on rank 0" in ckpt.Reader(root).list()[-1].unhealthy
    jobs.succeed(partial(resume_without_the_drift, loop, root), 3)


def test_a_weight_that_is_infinite_from_the_start_is_no_alarm(tmp_path, root):
    for total in (2, 4):
        trainer = make_trainer(tmp_path / "output", max_steps=total)
        trainer.model.transitions = torch.nn.Parameter(torch.tensor([1, 2, 3, 4, 5, -math.inf]))
        ckpt.transformers.train(trainer, root)
    assert [c.unhealthy for c in ckpt.Reader(root).list()] == [None, None]


def save_through_dcp(root):
    def state(value):
        return {
            "model": {str(i): torch.full((64,), value) for i in range(6)},
            "seed": torch.tensor(dist.get_rank()),
        }

    with ckpt.Saver(root) as saver:
        for step, value in enumerate([1.0, 2.0 + (dist.get_rank() == 0), math.nan]):
            dcp.save(state(value), storage_writer=ckpt.dcp.StorageWriter(saver, step=step))
    healthy, drifted, diverged = ckpt.Reader(root).list()
    assert (healthy.unhealthy, drifted.diverged, diverged.diverged) == (None, False, True)
    assert "model.0 differs on rank 0" in drifted.unhealthy
    loaded = state(0.0)
    dcp.load(loaded, storage_reader=ckpt.dcp.StorageReader(ckpt.Reader(root)))
    assert all(values.eq(2).all() for values in loaded["model"].values())


def test_dcp_stores_one_replica_and_falls_back(root):
    jobs.succeed(partial(save_through_dcp, root), 3)
