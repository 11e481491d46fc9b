"""ckpt rehearse, with the examples."""

import sys

import pytest
from jobs import EXAMPLES
from test_rehearse import rehearse, script, verdict

pytestmark = pytest.mark.long


@pytest.mark.parametrize(
    "command",
    [
        ["pytorch/fashion.py", "--examples=200", "--root"],
        ["pytorch/train.py", "--save-every=2", "--root"],
        ["evaluator/main.py", "train"],
    ],
)
def test_plain_example_is_exact(tmp_path, root, command):
    done = rehearse(tmp_path, sys.executable, EXAMPLES / command[0], *command[1:], root, steps=5)
    assert verdict(done)["verdict"] == "exact" and not root.exists()


def test_lightning_example_is_exact(tmp_path, root):
    done = rehearse(tmp_path, sys.executable, EXAMPLES / "lightning/train.py", root, steps=4)
    assert verdict(done)["verdict"] == "exact" and not root.exists()


def test_transformers_example_is_exact_and_its_output_is_left_alone(tmp_path, root):
    real = tmp_path / "output/checkpoint-500"
    real.mkdir(parents=True)
    command = sys.executable, EXAMPLES / "transformers/train.py", root, "--output=output"
    assert verdict(rehearse(tmp_path, *command, steps=7))["verdict"] == "exact"
    assert list(real.parent.iterdir()) == [real] and not root.exists()


def test_dcp_example_is_exact(tmp_path, root):
    start = f"""
        import runpy, torch.distributed as dist
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        runpy.run_path({str(EXAMPLES / "dcp/train.py")!r}, run_name="__main__")
    """
    assert verdict(rehearse(tmp_path, *script(tmp_path, start), root, steps=4))["verdict"] == "exact"


def test_what_a_trainers_callback_does_not_save_is_named(tmp_path, root):
    left_out = """
        class Decay:
            factor = 1.0

            def state_dict(self):
                return {"factor": self.factor}

            def load_state_dict(self, state):
                self.factor = state["factor"]

        class Decaying(TrainerCallback):
            def on_step_end(self, args, state, control, model, **_):
                decay.factor *= 0.9
                model.lm_head.weight.data *= decay.factor

        decay = Decay()
        trainer.add_callback(Decaying())
        ckpt.transformers.train("""
    example = (
        (EXAMPLES / "transformers/train.py").read_text().replace("Trainer, T", "Trainer, TrainerCallback, T")
    )
    text = example.replace("\n    ckpt.transformers.train(", left_out.replace("\n    ", "\n"))
    result = verdict(rehearse(tmp_path, *script(tmp_path, text), root, "--output=output", steps=3))
    assert result["verdict"] == "differs" and result["causes"][0].startswith("decay ")


@pytest.mark.parametrize("command", [["accelerate", "--cpu"], ["lightning", "--devices=2", "--shard"]])
def test_example_on_two_ranks_is_exact(tmp_path, root, command):
    torchrun = "-m", "torch.distributed.run", "--master-addr=127.0.0.1", "--nproc-per-node=2"
    example = EXAMPLES / command[0] / "train.py", root, *command[1:]
    done = rehearse(tmp_path, sys.executable, *torchrun, *example, steps=5)
    assert verdict(done)["verdict"] == "exact" and not root.exists()
