"""What the Trainer's own resume gets wrong. A resumed run must end as an unbroken one."""

import itertools
import os
import random
import tempfile
from functools import partial

import numpy
import peft
import pytest
import torch
import transformers
from torch.utils.data import DataLoader, IterableDataset, Subset
from transformers import EarlyStoppingCallback, Trainer, TrainerCallback
from transformers.trainer_callback import ExportableState

import ckpt.transformers
from ckpt.transformers._state import State

pytestmark = pytest.mark.filterwarnings("ignore")

ROWS = [
    {"input_ids": row, "labels": row} for row in torch.randint(16, (10, 4), generator=torch.manual_seed(0))
]


class Crash(TrainerCallback):
    def __init__(self, step):
        self.step, self.steps = step, []

    def on_step_begin(self, args, state, control, **_):
        self.steps.append(state.global_step)
        if self.step is not None and state.global_step >= self.step:
            raise ZeroDivisionError


def gpt():
    config = transformers.GPT2Config(vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=1)
    return transformers.GPT2LMHeadModel(config)


def train(root, crash_at=None, model=gpt, others=list, parts=lambda _: {}, **settings):
    """An epoch has 5 steps. Each start has a new disk. Without a root, ckpt has no part in it."""
    transformers.set_seed(0)
    model, crash = model(), Crash(crash_at)
    defaults = {"max_steps": 12, "save_steps": 1 if root else 99, "logging_steps": 4, "learning_rate": 0.01}
    with tempfile.TemporaryDirectory() as output:
        args = transformers.TrainingArguments(
            output,
            use_cpu=True,
            report_to="none",
            disable_tqdm=True,
            **{"per_device_train_batch_size": 2} | defaults | settings,
        )
        parts = {"train_dataset": ROWS, "eval_dataset": ROWS[:2]} | parts(model)
        trainer = parts.pop("trainer", Trainer)(model, args, callbacks=[crash, *others()], **parts)
        trainer.output = ckpt.transformers.train(trainer, root) if root else trainer.train()
    trainer.steps = crash.steps
    return trainer


def assert_same(got, want):
    torch.testing.assert_close(got.model.state_dict(), want.model.state_dict(), rtol=0, atol=0)
    logs = [
        [(log["step"], log.get("loss"), log.get("eval_loss")) for log in trainer.state.log_history]
        for trainer in (got, want)
    ]
    assert [log for log in logs[0] if log[1] or log[2]] == [log for log in logs[1] if log[1] or log[2]]
    assert got.output[:2] == want.output[:2]


def lora():
    return peft.LoraConfig(r=2, target_modules=["c_attn"], init_lora_weights=False)


def adapted(train_the_norm=False):
    model = peft.get_peft_model(gpt(), lora())
    model.add_adapter("reference", lora())
    model.base_model.transformer.ln_f.requires_grad_(train_the_norm)
    return model


def experts():
    """save_pretrained gives their weights other names."""
    sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 4, "num_local_experts": 2}
    ones = dict.fromkeys(("num_hidden_layers", "num_attention_heads", "num_key_value_heads"), 1)
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes, **ones))


class Stream(IterableDataset):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(random.sample(ROWS[self.epoch % 2 :], 9))


class Masking:
    def __init__(self, seed=None):
        self.generator = seed and torch.Generator().manual_seed(seed)

    def __call__(self, rows):
        batch = transformers.default_data_collator(rows)
        return batch | {"input_ids": batch["input_ids"] * torch.randint(2, (4,), generator=self.generator)}


class OwnLoader(Trainer):
    def get_train_dataloader(self):
        return DataLoader(ROWS, 2, shuffle=True, collate_fn=Masking())


class Steering(TrainerCallback, ExportableState):
    """It resets its state at the start, and changes the optimizer and the length of an epoch."""

    def __init__(self, epochs=0):
        self.epochs = epochs

    def on_train_begin(self, args, state, control, **_):
        self.count = 0

    def on_epoch_begin(self, args, state, control, model, optimizer, **_):
        self.epochs += 1
        model.lm_head.weight.data *= 0.9
        if self.epochs == 2:
            optimizer.add_param_group({"params": model.transformer.ln_f.requires_grad_().parameters()})

    def on_step_end(self, args, state, control, optimizer, **_):
        self.count += 1
        control.should_epoch_stop = self.count == 4
        optimizer.param_groups[0]["lr"] = numpy.float64(0.1 / self.count)

    def state(self):
        return {"args": {"epochs": self.epochs}, "attributes": {"count": getattr(self, "count", 0)}}


def frozen():
    model = gpt()
    model.transformer.ln_f.requires_grad_(False)
    return model


STARTS = itertools.count()


def unordered(model):
    """Stands for a set of parameters, whose order is another at each start."""
    parameters = list(model.parameters())
    random.Random(next(STARTS)).shuffle(parameters)
    return {"optimizers": (torch.optim.AdamW(parameters, lr=0.01), None)}


def having(**parts):
    return {"parts": lambda _: parts}


PLATEAU = {"lr_scheduler_type": "reduce_lr_on_plateau", "metric_for_best_model": "loss"}
PERSISTENT = {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}
BEST = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "load_best_model_at_end": True}
CASES = {
    "type of moments": {"model": lambda: gpt().bfloat16(), "optim": "adafactor"},
    "order of parameters": {"parts": unordered},
    "adapters": {"model": partial(adapted, train_the_norm=True)},
    "renamed weights": {"model": experts},
    "stream": having(train_dataset=Stream()),
    "gradients across passes": having(train_dataset=Stream())
    | {"gradient_accumulation_steps": 2, "save_strategy": "epoch"},
    "random collator": {"parts": lambda _: {"data_collator": Masking()}, "gradient_accumulation_steps": 2},
    "seeded collator": {"parts": lambda _: {"data_collator": Masking(1)}},
    "loader of a subclass": having(trainer=OwnLoader),
    "global shuffle": {"accelerator_config": {"use_seedable_sampler": False}},
    "workers that draw": having(data_collator=Masking()) | PERSISTENT,
    "workers that do not": PERSISTENT | {"eval_strategy": "epoch"},
    "evaluations": PLATEAU | {"eval_strategy": "epoch", "eval_on_start": True},
    "callback": PLATEAU | {"model": frozen, "others": lambda: [Steering()], "eval_strategy": "epoch"},
}
CASES["callback"]["lr_scheduler_kwargs"] = {"patience": 99}
LONG = (
    "workers that do not",
    "workers that draw",
    "seeded collator",
    "global shuffle",
    "loader of a subclass",
    "gradients across passes",
)


@pytest.mark.parametrize("case", [pytest.param(c, marks=[pytest.mark.long] * (c in LONG)) for c in CASES])
def test_resume_is_exact(tmp_path, root, case):
    run = partial(train, **CASES[case])
    want = run(tmp_path / "unbroken" if case == "workers that draw" else None)
    for step in (3, 5, 8):
        with pytest.raises(ZeroDivisionError):
            run(root, step)
    got = run(root)
    assert got.steps[0] == (6 if case == "gradients across passes" else 8)
    assert_same(got, want)
    if case in ("adapters", "evaluations"):
        assert_same(run(root), want)


@pytest.mark.long
@pytest.mark.parametrize("case", ["adapters", "renamed weights", "stream"])
def test_folder_with_only_the_trainers_files_resumes(root, monkeypatch, case):
    """Earlier releases of ckpt stored such folders."""
    settings = {"adapters": {"model": adapted}, "stream": having(train_dataset=Repeating())}.get(
        case, CASES[case]
    )
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(State, "write", lambda *_, **__: None)
        train(root, 8, **settings)
    got, want = train(root, **settings), train(None, **settings)
    assert got.steps[0] == 8
    torch.testing.assert_close(got.model.state_dict(), want.model.state_dict(), rtol=0, atol=0)


class Repeating(IterableDataset):
    def __iter__(self):
        return iter(ROWS)


def test_best_model_comes_back_whole(root):
    settings = {"model": experts, "max_steps": 4, "lr_scheduler_type": "constant"}
    best = train(root, greater_is_better=True, **BEST, **settings)
    assert best.state.best_global_step < 4
    want = train(
        None, **BEST | settings | {"max_steps": best.state.best_global_step, "load_best_model_at_end": False}
    )
    torch.testing.assert_close(best.model.state_dict(), want.model.state_dict(), rtol=0, atol=0)


class Loaded(Subset):
    count = 0

    def __getitems__(self, indices):
        self.count += 1
        return super().__getitems__(indices)

    def __getitem__(self, index):
        return super().__getitem__(index)


def test_batches_that_are_skipped_are_not_loaded(root):
    rows = Loaded(ROWS * 4, range(40))
    settings = having(train_dataset=rows) | {"max_steps": 20, "save_steps": 18}
    with pytest.raises(ZeroDivisionError):
        train(root, 18, **settings)
    rows.count = 0
    assert train(root, **settings).steps == [18, 19]
    assert rows.count == 4


class StopAt(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_training_stop |= state.global_step == 7


def test_stopped_run_stays_stopped_while_it_has_its_stopper(root):
    want = train(root, others=lambda: [StopAt()], save_steps=5)
    got = train(root, others=lambda: [StopAt()], save_steps=5)
    assert (got.state.global_step, got.steps) == (7, [])
    assert_same(got, want)
    assert_same(train(root, save_steps=5), train(None))


def test_patience_is_counted_on_and_can_be_raised(root):
    def run(patience, crash_at=None):
        stopper = partial(EarlyStoppingCallback, patience, early_stopping_threshold=9)
        settings = {
            "eval_strategy": "epoch",
            "metric_for_best_model": "loss",
            "save_steps": 4,
            "max_steps": 30,
        }
        return train(root, crash_at, others=lambda: [stopper()], **settings)

    with pytest.raises(ZeroDivisionError):
        run(2, crash_at=13)
    assert [run(patience).steps for patience in (2, 2, 3)] == [[12, 13, 14], [], [15, 16, 17, 18, 19]]


class Opaque:
    pass


class Tied(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first = self.second = torch.nn.Embedding(16, 2)

    def forward(self, input_ids, labels):
        return {"loss": self.first(input_ids).sum()}


class Spoiling(TrainerCallback):
    def on_step_end(self, args, state, control, lr_scheduler, **_):
        lr_scheduler.policy = Opaque()


@pytest.mark.parametrize(
    ("message", "settings"),
    [("scheduler.policy is a .*Opaque", {"others": lambda: [Spoiling()]}), ("share memory", {"model": Tied})],
)
def test_what_would_not_resume_is_refused_by_the_first_step(root, message, settings):
    with pytest.raises(ckpt.UsageError, match=message):
        train(root, 1, save_steps=10, **settings)


def test_no_scratch_folder_would_be_pushed_to_the_hub(root):
    pushed = []

    class Listing(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            pushed.extend(os.listdir(args.output_dir))

    for steps in (2, 4):
        train(root, others=lambda: [Listing()], max_steps=steps)
    assert any("scratch" in name for name in pushed)
    assert all(name.startswith(("_", "checkpoint-")) for name in pushed)


def test_old_release_is_refused_before_the_root_is_opened(root, monkeypatch):
    monkeypatch.setattr("transformers.__version__", "4.56.2")
    with pytest.raises(ckpt.UsageError, match=r"transformers 4\.57 or newer"):
        train(root)
    assert not root.exists()
