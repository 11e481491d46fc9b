"""AdaLoRA keeps its scores outside every state_dict. Each loop is broken off while it prunes, and after."""

import peft
import pytest
import test_lightning_resume as with_lightning
import test_transformers_resume as with_trainer
import torch
from transformers import TrainerCallback

import ckpt

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.parametrize("crash_at", [8, 11])]


def adapt(model, targets):
    config = peft.AdaLoraConfig(
        init_r=4, target_r=2, tinit=1, tfinal=3, total_step=12, target_modules=targets
    )
    return peft.get_peft_model(model, config)


def test_steps(root, crash_at):
    def train(root, crash_at=None):
        torch.manual_seed(0)
        model = adapt(torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 4)), ["0", "1"])
        optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
        with ckpt.Saver(root) as saver:
            for step in saver.steps({"model": model, "optimizer": optimizer}, 12, every=1):
                if step == crash_at:
                    break
                model.base_model.model(torch.randn(8, 4)).square().mean().backward()
                optimizer.step()
                model.base_model.update_and_allocate(step)
                optimizer.zero_grad()
        return model.state_dict()

    train(root / "broken", crash_at)
    torch.testing.assert_close(train(root / "broken"), train(root / "whole"), rtol=0, atol=0)


@pytest.mark.parametrize("targets", [["0"], ["0", "1"]])
def test_a_lenient_load_keeps_the_scores_of_the_same_adapters(root, crash_at, targets):
    def build(targets):
        model = adapt(torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 4)), targets)
        return model, torch.optim.Adam(model.parameters(), lr=0.05)

    def pruning_of(model):
        return model.base_model.rankallocator.exp_avg_ipt, model.peft_config["default"].rank_pattern

    trained, optimizer = build(["0"])
    with ckpt.Saver(root) as saver:
        for step in saver.steps({"model": trained, "optimizer": optimizer}, crash_at):
            trained.base_model.model(torch.randn(8, 4)).square().mean().backward()
            optimizer.step()
            trained.base_model.update_and_allocate(step)
            optimizer.zero_grad()
    model, optimizer = build(targets)
    ckpt.Reader(root).load({"model": model, "optimizer": optimizer}, strict=False)
    if targets == ["0"]:
        torch.testing.assert_close(pruning_of(model), pruning_of(trained), rtol=0, atol=0)
    else:
        assert pruning_of(model) == ({}, None)


def test_trainer(root, crash_at):
    class Allocate(TrainerCallback):
        def on_optimizer_step(self, args, state, control, model, **_):
            model.base_model.update_and_allocate(state.global_step)

    settings = {
        "model": lambda: adapt(with_trainer.gpt(), ["c_attn", "c_fc"]),
        "others": lambda: [Allocate()],
    }
    with pytest.raises(ZeroDivisionError):
        with_trainer.train(root, crash_at, **settings)
    with_trainer.assert_same(with_trainer.train(root, **settings), with_trainer.train(None, **settings))


def test_lightning(root, crash_at):
    class Adapted(with_lightning.Model):
        def __init__(self):
            super().__init__()
            self.backbone = adapt(self.backbone, ["0", "2"])

        def loss(self, batch):
            return (self.head(self.backbone.base_model.model(batch)) - batch[:, :1]).square().mean()

        def on_after_backward(self):
            self.backbone.base_model.update_and_allocate(self.global_step)

    with pytest.raises(ZeroDivisionError):
        with_lightning.fit(root, Adapted, crash_at, max_epochs=2)
    resumed, unbroken = (with_lightning.fit(where, Adapted, max_epochs=2) for where in (root, None))
    with_lightning.assert_same(resumed, unbroken)
