"""Runs a small trainer with and without a restart, to compare the two."""

import torch
from torch import nn

import ckpt


def mlp():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))


def backward(model):
    (model(torch.randn(8, 4)) - 1).square().mean().backward()


def train(model, *optimizers):
    for optimizer in optimizers:
        optimizer.zero_grad()
    backward(model)
    for optimizer in optimizers:
        optimizer.step()


def run(root, trainer, *, stop_at=None, back_at=None, total=8, options=None):
    """trainer() returns a state, what makes a step, and what gives the result. Every step is saved.

    At step back_at the run goes back to step 1, once.
    """
    torch.manual_seed(0)
    state, make_step, result = trainer()
    with ckpt.Saver(root, **options or {}) as saver:
        for step in saver.steps(state, total, every=1):
            if step == stop_at:
                return None
            if step == back_at:
                saver.rollback(state, "step=1", generators=True)
                back_at = None
                continue
            make_step(step)
    return result()


def assert_same(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0)


def assert_resumes(folder, trainer, restarted=None, *, stops=(1, 2, 5), rolls_back=True, **options):
    """The run is restarted at each of stops, as restarted if that is given. Another one is rolled back."""
    want = run(folder / "unbroken", trainer, options=options)
    for i, stop in enumerate(stops):
        run(folder / "broken", restarted if i and restarted else trainer, stop_at=stop, options=options)
    assert_same(run(folder / "broken", restarted or trainer, options=options), want)
    if rolls_back:
        assert_same(run(folder / "rolled back", trainer, back_at=6, options=options), want)
