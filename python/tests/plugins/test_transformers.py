"""ckpt.transformers."""

import os
import shutil
import signal
from functools import partial
from pathlib import Path

import jobs
import pytest
import rig
import torch
from transformers import (
    AutoModelForCausalLM,
    GPT2Config,
    GPT2LMHeadModel,
    Trainer,
    TrainingArguments,
    set_seed,
)

import ckpt.transformers

pytestmark = pytest.mark.filterwarnings("ignore")


def make_trainer(output: Path, **settings: object) -> Trainer:
    """An epoch has 5 steps. The score is best at step 4, and ties with that at step 6."""
    set_seed(0)
    config = GPT2Config(vocab_size=16, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(16, (40, 4))]
    defaults = {"max_steps": 12, "save_steps": 2, "learning_rate": 0.01, "disable_tqdm": True}
    arguments = TrainingArguments(str(output), use_cpu=True, report_to="none", **defaults | settings)
    trainer = Trainer(GPT2LMHeadModel(config), arguments, train_dataset=rows, eval_dataset=rows[:2])
    trainer.compute_metrics = lambda _: {"score": -abs(trainer.state.global_step - 5)}
    return trainer


BEST = {
    "eval_strategy": "steps",
    "eval_steps": 2,
    "load_best_model_at_end": True,
    "metric_for_best_model": "score",
}


def train(root: Path, output: Path, weights: Path, **settings: object) -> None:
    trainer = make_trainer(output, **settings)
    ckpt.transformers.train(trainer, root, keep=ckpt.Keep(last=2))
    jobs.write_weights(trainer.model, weights)


def train_unbroken(output: Path, weights: Path, **settings: object) -> None:
    trainer = make_trainer(output, **settings)
    trainer.train()
    jobs.write_weights(trainer.model, weights)


def test_best_comes_from_the_store_to_a_new_disk(tmp_path: Path, root: Path) -> None:
    want, got = tmp_path / "want", tmp_path / "got"
    train_unbroken(tmp_path / "unbroken", want, **BEST)
    first = partial(train, root, tmp_path / "first", got, save_total_limit=1, **BEST)
    assert jobs.run(first, before=jobs.Signal(signal.SIGTERM, 11)) == [75]
    assert rig.stored_steps(root) == [4, 10, 11]
    shutil.rmtree(tmp_path / "first")
    for disk in ("second", "after the end"):
        train(root, tmp_path / disk, got, **BEST)
        jobs.assert_same_weights(got, want)
        assert rig.stored_steps(root) == [4, 11, 12]
        assert not list((tmp_path / disk).glob("*ckpt-*"))

    reader = ckpt.Reader(root)
    best = reader.restore_to(tmp_path / "best", number=reader.list()[0].number)
    jobs.write_weights(AutoModelForCausalLM.from_pretrained(best.directory), got)
    jobs.assert_same_weights(got, want)

    rig.flip_last_byte(root, best.number)
    with pytest.raises(ckpt.Error, match="best model"):
        train(root, tmp_path / "without the best", got, **BEST)


@pytest.mark.parametrize(("size", "step", "jit"), [(1, 3, True), (1, 5, False), (2, 7, True)])
def test_sigterm_save_is_stored_and_exact(
    tmp_path: Path, root: Path, size: int, step: int, jit: bool
) -> None:
    want, got = tmp_path / "want", tmp_path / "got"
    settings = {"enable_jit_checkpoint": jit, "save_steps": 100, "eval_strategy": "epoch"}
    jobs.succeed(partial(train_unbroken, tmp_path / "unbroken", want, **settings), size)
    sigterm = jobs.Signal(signal.SIGTERM, step, rank=size - 1)
    status = jobs.run(partial(train, root, tmp_path / "first", got, **settings), size, before=sigterm)
    assert (status, rig.stored_steps(root)) == ([0 if jit else 75] * size, [step])
    jobs.succeed(partial(train, root, tmp_path / "second", got, **settings), size)
    jobs.assert_same_weights(got, want)

    # Ranks that share a folder store each file once.
    files = list((tmp_path / "second/checkpoint-12").iterdir())
    assert ckpt.Reader(root).list()[-1].bytes == sum(file.stat().st_size for file in files)


def train_as_node(root: Path, disks: Path, weights: Path) -> None:
    """Each rank is the first of a node, with a disk of its own."""
    os.environ["LOCAL_RANK"] = "0"
    train(root, disks / os.environ["RANK"], weights)


def test_nodes_that_share_no_disk(tmp_path: Path, root: Path) -> None:
    want, got = tmp_path / "want", tmp_path / "got"
    jobs.succeed(partial(train_unbroken, tmp_path / "unbroken", want), 2)
    first = partial(train_as_node, root, tmp_path / "first", got)
    assert jobs.run(first, 2, before=jobs.Signal(signal.SIGTERM, 7)) == [75, 75]
    jobs.succeed(partial(train_as_node, root, tmp_path / "second", got), 2)
    jobs.assert_same_weights(got, want)


def test_damage_falls_back_and_a_finished_run_stays(tmp_path: Path, root: Path) -> None:
    want, got = tmp_path / "want", tmp_path / "got"
    train(root, tmp_path / "output", want)
    rig.flip_last_byte(root, 6)
    for _ in range(2):
        train(root, tmp_path / "output", got)
        jobs.assert_same_weights(got, want)
        assert rig.stored_steps(root) == [10, 12]


def test_a_rollback_is_resumed_from_and_the_best_is_exported(tmp_path: Path, root: Path) -> None:
    want, got = tmp_path / "want", tmp_path / "got"
    ckpt.transformers.train(make_trainer(tmp_path / "output", **BEST), root)
    ckpt.rollback(root, "step=2")
    trainer = make_trainer(tmp_path / "output", max_steps=6, **BEST)
    ckpt.transformers.train(trainer, root)
    assert rig.stored_steps(root) == [2, 4, 6, 8, 10, 12, 4, 6]
    ckpt.Reader(root).export(tmp_path / "best", number="best=eval_score:max", pretrained=True)
    jobs.write_weights(trainer.model, want)
    jobs.write_weights(AutoModelForCausalLM.from_pretrained(tmp_path / "best"), got)
    jobs.assert_same_weights(got, want)

    # The abandoned checkpoint of that step does not stand in for it.
    ckpt.remove(root, "step=4")
    with pytest.raises(ckpt.Error, match="best model"):
        ckpt.transformers.train(make_trainer(tmp_path / "new disk", max_steps=6, **BEST), root)


def test_what_would_lose_state_is_refused(tmp_path: Path, root: Path) -> None:
    with pytest.raises(ckpt.UsageError, match="save_only_model"):
        ckpt.transformers.train(make_trainer(tmp_path, save_only_model=True), root)
    with pytest.raises(ckpt.UsageError, match="eval_score:max"):
        ckpt.transformers.train(
            make_trainer(tmp_path, **BEST), root, keep=ckpt.Keep(best=1, best_by="loss:min")
        )
    assert not root.exists()


def test_killed_example_on_s3_ends_as_an_unbroken_one(tmp_path: Path) -> None:
    root, want, got = rig.remote_root("CKPT_TEST_S3"), tmp_path / "want", tmp_path / "got"
    # Every run starts in a new folder, so its output is on a new disk.
    jobs.succeed(partial(jobs.run_example, "transformers", want, tmp_path / "unbroken", "--output=output"))
    example = partial(jobs.run_example, "transformers", got, root, "--output=output")
    jobs.kill_at_random(example, root, 1, kills=2, steps=(11, 19))
    jobs.assert_same_weights(got, want)
