"""ckpt.transformers on several nodes, and with a sharded model."""

import math
import os
import signal
import types
from functools import partial

import jobs
import pytest
import rig
import torch.distributed as dist
from test_accelerate import turn_on_fsdp
from test_poison import after_step
from test_transformers import BEST, make_trainer, train, train_unbroken
from torch.distributed.fsdp import fully_shard

import ckpt.transformers

pytestmark = pytest.mark.filterwarnings("ignore")


def resume_as_node(root, output, weights, disks, want, damaged_for=None):
    """Each rank is a node. want has the numbers that each one fetches, where None is the newest."""
    rank, fetched, restore_to = dist.get_rank(), [], ckpt.Reader.restore_to
    os.environ["LOCAL_RANK"] = "0"

    def counting(reader, folder, number=None, **options):
        fetched.append(number)
        if len(fetched) == 1 and len(set(disks)) > 1:
            dist.barrier()  # which all pass only if they fetch at the same time
        if number is None and rank == damaged_for:
            number = reader.list()[-2].number
        return restore_to(reader, folder, number=number, **options)

    def look(*_):
        assert not list((output / disks[rank]).glob("*scratch*/files/newest"))
        looks.append(True)

    ckpt.Reader.restore_to, looks = counting, []
    trainer = make_trainer(output / disks[rank], max_steps=8, **BEST)
    if rank == 0:
        after_step(2, look)
    ckpt.transformers.train(trainer, root)
    assert fetched == want[rank] and looks == [True] * (rank == 0)
    jobs.write_weights(trainer.model, weights)


@pytest.mark.long
@pytest.mark.parametrize(
    ("disks", "stop_at", "want", "damaged_for"),
    [
        ("aa", 5, [[None, 2], []], None),
        ("ab", 4, [[None], [None]], None),  # the newest is the best
        ("ab", 5, [[None, 2], [None]], 1),
    ],
)
def test_a_resume_fetches_once_for_each_disk(tmp_path, root, disks, stop_at, want, damaged_for):
    unbroken, got = tmp_path / "want", tmp_path / "got"
    jobs.succeed(partial(train_unbroken, tmp_path / "unbroken", unbroken, max_steps=8, **BEST), 2)
    first = partial(train, root, tmp_path / "first", got, max_steps=8, **BEST)
    assert jobs.run(first, 2, before=jobs.Signal(signal.SIGTERM, stop_at)) == [75, 75]
    jobs.succeed(partial(resume_as_node, root, tmp_path / "second", got, disks, want, damaged_for), 2)
    jobs.assert_same_weights(got, unbroken)


def train_sharded(root, output, weights, kind):
    os.environ["LOCAL_RANK"] = "0"
    trainer = make_trainer(output / os.environ["RANK"])
    turn_on_fsdp(trainer.accelerator, state_dict_type=kind)
    trainer.is_fsdp_enabled = True
    ckpt.transformers.train(trainer, root)
    assert hasattr(next(trainer.model.parameters()), "placements")
    jobs.write_weights(trainer.model, weights)


def poison_the_last_step(*args):
    """No gradient has seen it, so the optimizer's state is still finite."""
    after_step(2, lambda weight, _: weight.to_local().fill_(math.nan if dist.get_rank() else 1))
    with pytest.raises(ckpt.DivergedError, match=r"transformer\.h\.0\.mlp\.c_proj\.weight"):
        train_sharded(*args)


@pytest.mark.long
@pytest.mark.parametrize("kind", ["SHARDED_STATE_DICT", "FULL_STATE_DICT"])
def test_fsdp2_resumes_exactly_on_nodes_that_share_no_disk(tmp_path, root, kind):
    want, got = tmp_path / "want", tmp_path / "got"
    jobs.succeed(partial(train_sharded, tmp_path / "unbroken", tmp_path / "a", want, kind), 2)
    first = partial(train_sharded, root, tmp_path / "b", got, kind)
    assert jobs.run(first, 2, before=jobs.Signal(signal.SIGTERM, 7)) == [75, 75]
    jobs.succeed(partial(train_sharded, root, tmp_path / "c", got, kind), 2)
    jobs.assert_same_weights(got, want)
    assert rig.stored_steps(root) == [2, 4, 6, 7, 8, 10, 12]
    jobs.succeed(partial(poison_the_last_step, tmp_path / "poisoned", tmp_path / "d", got, kind), 2)


def shard_by_hand(root, output):
    trainer = make_trainer(output)
    fully_shard(trainer.model)
    with pytest.raises(ckpt.UsageError, match="only rank 0's part"):
        ckpt.transformers.train(trainer, root)


def test_a_model_that_the_trainer_would_save_in_part_is_refused(tmp_path, root):
    jobs.succeed(partial(shard_by_hand, root, tmp_path), 2)
    trainer = make_trainer(tmp_path)
    trainer.model._tp_size = 2
    with pytest.raises(ckpt.UsageError, match="tensor parallelism"):
        ckpt.transformers.train(trainer, root)
    assert not root.exists()


NVME = {"zero_optimization": {"offload_optimizer": {"device": "nvme"}}}


@pytest.mark.parametrize(
    ("config", "match"),
    [
        ({"nebula": {"enabled": True}}, "nebula"),
        ({"datastates_ckpt": {}}, "datastates_ckpt"),
        ({"checkpoint": {"writer": {"decoupled": True}}}, "decoupled"),
        (NVME | {"checkpoint": {"use_node_local_storage": True}}, "use_node_local_storage"),
    ],
)
def test_deepspeed_settings_that_would_lose_files_are_refused(tmp_path, root, config, match):
    """DeepSpeed is not installed, so the Trainer is only told that it is on."""
    trainer, plugin = make_trainer(tmp_path), types.SimpleNamespace(deepspeed_config=config)
    trainer.is_deepspeed_enabled = True
    trainer.accelerator = types.SimpleNamespace(state=types.SimpleNamespace(deepspeed_plugin=plugin))
    with pytest.raises(ckpt.UsageError, match=match):
        ckpt.transformers.train(trainer, root)
    assert not root.exists()


def test_a_folder_of_deepspeed_does_not_resume_without_it(tmp_path, root):
    folder = tmp_path / "theirs"
    (folder / "global_step2").mkdir(parents=True)
    (folder / "global_step2/mp_rank_00_model_states.pt").write_text("x")
    (folder / "trainer_state.json").write_text('{"best_model_checkpoint": null}')
    rig.command("commit", root, folder, "--step=2")
    with pytest.raises(ckpt.IncompatibleError, match="only DeepSpeed"):
        ckpt.transformers.train(make_trainer(tmp_path / "output"), root)
