"""When the plug-ins that have a loop save and stop."""

import contextlib
import logging
import os
import signal
import types
from functools import partial
from pathlib import Path
from unittest import mock

import jobs
import pytest
import rig
import test_lightning
import test_transformers
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

import ckpt
from ckpt._engine.session import Session


def fit_lightning(root, total, every, **options):
    checkpoint = ckpt.lightning.Checkpoint(root, every=every, **options)
    size = int(os.environ.get("WORLD_SIZE", "1"))
    test_lightning.fit(checkpoint, max_epochs=-1, max_steps=total, devices=size)


def train_transformers(root, total, every, **options):
    trainer = test_transformers.make_trainer(Path("output"), max_steps=total, save_steps=every)
    ckpt.transformers.train(trainer, root, **options)


pytestmark = pytest.mark.parametrize("loop", [fit_lightning, train_transformers])


class Script:
    """Acts on the last rank, during the optimizer steps given. To the schedule, each step takes 10 ms."""

    def __init__(self, root, *, outage=(), sigterm=None):
        self.root, self.outage, self.sigterm = root, outage, sigterm
        self.step, self.trouble = 0, contextlib.ExitStack()
        ckpt._schedule.time = types.SimpleNamespace(monotonic=lambda: self.step / 100)
        register_optimizer_step_post_hook(self.act)

    def act(self, *_):
        self.step += 1
        if dist.is_initialized() and dist.get_rank() == 0:
            return
        if self.step not in self.outage:
            self.trouble.close()
        elif self.step == self.outage[0]:
            self.trouble.enter_context(rig.outage(self.root))
        if self.step == self.sigterm:
            signal.raise_signal(signal.SIGTERM)


def stop_at_a_meeting(loop, root):
    Script(root, sigterm=60)
    votes = ckpt._peers.largest = mock.Mock(wraps=ckpt._peers.largest)
    with pytest.raises(ckpt.Stopped) as stopped:
        loop(root, 1000, 1000)
    assert 60 <= stopped.value.step <= 85  # within a quarter of a second
    assert rig.stored_steps(root) == [stopped.value.step]
    assert 0 < votes.call_count < 12


def test_ranks_seldom_meet_and_still_stop_promptly(root, loop):
    jobs.succeed(partial(stop_at_a_meeting, loop, root), 2)


def train_through_failed_saves(loop, root):
    Script(root, outage=range(1, 3))
    loop(root, 5, 1)
    assert rig.stored_steps(root) in ([3, 4, 5], [2, 3, 4, 5])


def fail_too_many_saves(loop, root):
    script = Script(root, outage=range(1, 99))
    with pytest.raises(ckpt.Error, match="save checkpoint"):
        loop(root, 20, 1, max_failed_saves=1)
    assert script.step == 3  # a background save's failure shows at the next save


def try_the_last_save_again(loop, root):
    script = Script(root, outage=range(1, 99), sigterm=1)
    logging.getLogger("ckpt").addFilter(lambda record: "again" not in record.msg or script.trouble.close())
    deadline = mock.patch.object(Session, "give_up_after", autospec=True, side_effect=Session.give_up_after)
    with deadline as give_up_after, pytest.raises(ckpt.Stopped):
        loop(root, 20, 20, grace=200)
    assert rig.stored_steps(root) == [1]
    assert [call.args[1] for call in give_up_after.call_args_list] == [200, None]


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("job", [train_through_failed_saves, fail_too_many_saves, try_the_last_save_again])
def test_in_an_outage(root, loop, job, size):
    jobs.succeed(partial(job, loop, root), size)


def give_up_on_a_stuck_rank(loop, root):
    def hang(*_, **__):
        rig.wait_until(Path("given up").exists)
        os._exit(0)

    Script(root, sigterm=1)
    if dist.get_rank() == 1:
        Session.save = Session.save_folder = hang
    with pytest.raises(ckpt.Error, match="grace period"):
        loop(root, 20, 20, grace=0.5)
    Path("given up").touch()


def test_the_last_save_is_given_up_after_the_grace_period(root, loop):
    jobs.succeed(partial(give_up_on_a_stuck_rank, loop, root), 2)
