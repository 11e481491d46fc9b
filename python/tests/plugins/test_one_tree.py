"""What one framework has saved, another way of loading reads."""

from functools import partial

import jobs
import lightning
import pytest
import rig
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from test_dcp import Holder, PicklingPlanner, assert_is_at, failure_of, state_at
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh

import ckpt.lightning
import ckpt.transformers
from ckpt._engine.load import Candidate
from ckpt.dcp import StorageReader, StorageWriter

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def assert_same(got, want):
    torch.testing.assert_close(dict(got), dict(want), rtol=0, atol=0)


class Job:
    """Its second layer gets a first gradient at step 3. An average of the model comes first in the state."""

    def __init__(self, root, layout):
        torch.manual_seed(0)
        self.root, self.layout = root, layout
        self.average, self.model = (torch.nn.ModuleList(torch.nn.Linear(4, 4) for _ in "ab") for _ in "ab")
        for layer in self.model if dist.is_initialized() else ():
            fully_shard(layer, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
        groups = [{"params": layer.parameters()} for layer in self.model]
        self.optimizer = torch.optim.AdamW(groups, lr=0.05)
        self.scheduler = torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [3])
        self.options = StateDictOptions(flatten_optimizer_state_dict=layout == "flat")

    def state(self):
        return {name: getattr(self, name) for name in ("average", "model", "optimizer", "scheduler")}

    def dcp_state(self):
        if self.layout == "plain":
            return self.state()
        weights, moments = get_state_dict(self.model, self.optimizer, options=self.options)
        return self.state() | {"model": weights, "optimizer": moments}

    def step(self, step, draw):
        self.model[step >= 3](draw(1, 4) + step).square().mean().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.scheduler.step()

    def with_steps(self, total, draw):
        with ckpt.Saver(self.root) as saver:
            for step in saver.steps(self.state(), total):
                self.step(step, draw)
        return self

    def with_dcp(self, total, draw):
        with ckpt.Saver(self.root) as saver:
            reader = StorageReader(saver)
            if reader.has_checkpoint():
                dcp.load(state := self.dcp_state(), storage_reader=reader)
                if self.layout != "plain":
                    loaded = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
                    set_state_dict(self.model, self.optimizer, **loaded, options=self.options)
            for step in range(reader.loaded.step if reader.loaded else 0, total):
                self.step(step, draw)
            writer = StorageWriter(saver, step=total)
            torch.rand(1)  # as training does while async_save runs
            dcp.save(self.dcp_state(), storage_writer=writer)
        return self


def move_and_go_on(folder, layout):
    new = partial(Job, folder / "to steps", layout)
    new().with_dcp(2, torch.randn)
    want = Job(folder / "unbroken", layout).with_steps(5, torch.randn)
    assert_same(new().with_steps(5, torch.randn).model.state_dict(), want.model.state_dict())

    # DCP restores no generators.
    new = partial(Job, folder / "to and fro", layout)
    new().with_steps(2, torch.ones)
    new().with_dcp(4, torch.ones)
    want = Job(folder / "unbroken too", layout).with_steps(5, torch.ones)
    assert_same(new().with_steps(5, torch.ones).model.state_dict(), want.model.state_dict())


@pytest.mark.parametrize("layout", ["by name", "flat", "plain"])
def test_job_moves_between_dcp_and_steps(tmp_path, layout):
    move_and_go_on(tmp_path, layout)


def test_sharded_job_moves_between_dcp_and_steps(tmp_path):
    jobs.succeed(partial(move_and_go_on, tmp_path, "by name"), 2)
    root, path = tmp_path / "to and fro", "optimizer.state.model.1.weight.exp_avg"
    want = ckpt.Reader(tmp_path / "unbroken too")
    alone = Job(root, "by name")
    ckpt.Reader(root).load(alone.state(), number="step=4")
    assert torch.equal(
        alone.optimizer.state[alone.model[1].weight]["exp_avg"],
        ckpt.Reader(root).read(path, "step=4"),
    )
    alone.step(4, torch.ones)
    assert_same(alone.model.state_dict(), want.read("model"))


@pytest.mark.parametrize("layout", ["by name", "flat", "plain"])
def test_job_goes_on_from_an_import_of_dcps_own_folder(tmp_path, root, layout):
    job, want = Job(root, layout), Job(tmp_path / "unbroken", layout).with_steps(5, torch.ones)
    for step in range(2):
        job.step(step, torch.ones)
    dcp.save(job.dcp_state(), checkpoint_id=root / "step-2")
    with pytest.raises(ckpt.IncompatibleError, match="step-2 is a checkpoint of torch.distributed"):
        ckpt.Saver(root)
    for place, go_on in ((root, Job.with_steps), (tmp_path / "new", Job.with_dcp)):
        rig.command("import", "--step", 2, place, root / "step-2")
        assert_same(go_on(Job(place, layout), 5, torch.ones).model.state_dict(), want.model.state_dict())


def test_dcp_and_saver_read_each_others_values(root):
    with ckpt.Saver(root) as saver:
        dcp.save(state_at(1), storage_writer=StorageWriter(saver, step=1))
        saver.load(state := state_at(0))
        assert_is_at(state, 1)
        assert_is_at(ckpt.Reader(root).read(""), 1)
        saver.save(state_at(2), step=2)
        dcp.load(state, storage_reader=StorageReader(saver))
        assert_is_at(state, 2)

        trained = {"seen": {3: {}}, "queue": [{}, torch.ones(1)], "rates": {0.5: 1}}
        dcp.save({"app": Holder(trained), "none": {}}, storage_writer=StorageWriter(saver, step=3))
        saver.load({"app": (holder := Holder({"rates": {0.5: 0}})), "none": {}})
        assert holder.state == trained


def test_dcp_does_not_drop_accumulated_gradients(root):
    job = Job(root, "by name")
    with ckpt.Saver(root) as saver:
        job.model[0](torch.ones(4)).sum().backward()
        saver.save(job.state(), step=1)
        failure = failure_of(partial(dcp.load, job.dcp_state(), storage_reader=StorageReader(saver)))
        assert "no place for gradients.model.0." in str(failure)
        dcp.load({"model": job.model}, storage_reader=StorageReader(saver))


def test_milestones_of_an_older_release_stay_integers(root, monkeypatch):
    Job(root, "plain").with_dcp(2, torch.ones)
    values = Candidate.values

    def without_integer_keys(self, rank):
        return {key: value for key, value in values(self, rank).items() if key != "integer_keys"}

    monkeypatch.setattr(Candidate, "values", without_integer_keys)
    job = Job(root, "plain").with_steps(4, torch.ones)
    assert job.scheduler.get_last_lr() == pytest.approx([0.005] * 2)


def test_what_a_planner_serialized_needs_consent(root):
    with ckpt.Saver(root, allow_pickle=True) as saver:
        dcp.save({"lr": 0.5}, storage_writer=StorageWriter(saver, step=1), planner=PicklingPlanner())
    with pytest.raises(ckpt.IncompatibleError, match="allow_pickle"):
        ckpt.Reader(root).read("lr")
    assert ckpt.Reader(root, allow_pickle=True).read("lr") == 0.5


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)

    def training_step(self, batch):
        return self.layer(batch).sum()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def fit(root, steps, ckpt_path=None, devices=1):
    trainer = lightning.Trainer(
        callbacks=[ckpt.lightning.Checkpoint(root)] if root else [],
        max_steps=steps,
        devices=devices,
        accelerator="cpu",
        logger=False,
        enable_checkpointing=bool(root),
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Module(), torch.utils.data.DataLoader(torch.ones(8, 2)), ckpt_path=ckpt_path)
    return trainer


def fit_and_keep(root, file):
    trainer = fit(root, 2, devices=2)
    trainer.save_checkpoint(file)


def test_lightning_on_two_ranks_loads_on_one(root, tmp_path):
    jobs.succeed(partial(fit_and_keep, root, tmp_path / "own.ckpt"), 2)
    want, module, reader = torch.load(tmp_path / "own.ckpt"), Module(), ckpt.Reader(root)
    optimizer = module.configure_optimizers()
    reader.load({"state_dict": module, "optimizer_states": [optimizer]})
    assert_same(module.state_dict(), want["state_dict"])
    assert_same(optimizer.state_dict()["state"], want["optimizer_states"][0]["state"])
    assert reader.read("global_step") == reader.read("global_step", rank=1) == 2


def test_lightning_takes_over_its_own_folder_only_with_ckpt_path(root):
    fit(None, 2).save_checkpoint(file := root / "lightning_logs/version_0/checkpoints/last.ckpt")
    with pytest.raises(ckpt.IncompatibleError, match=f"{file} is a Lightning checkpoint.*as ckpt_path"):
        fit(root, 3)
    fit(root, 3, ckpt_path=file)
    assert ckpt.Reader(root).list()[0].step == 3


def new_gpt():
    config = transformers.GPT2Config(vocab_size=8, n_positions=4, n_embd=4, n_layer=1, n_head=1)
    return transformers.GPT2LMHeadModel(config)


def new_trainer(folder, steps):
    args = transformers.TrainingArguments(
        folder, max_steps=steps, use_cpu=True, report_to=[], disable_tqdm=True
    )
    return transformers.Trainer(new_gpt(), args, train_dataset=[{"input_ids": [1, 2], "labels": [1, 2]}] * 8)


def test_trainer_takes_over_its_output_dir_and_its_tied_weights_load(root):
    new_trainer(root, 1).train()
    with pytest.raises(ckpt.IncompatibleError, match="checkpoint-1 is .* as resume_from_checkpoint"):
        ckpt.transformers.train(new_trainer(root, 2), root)
    ckpt.transformers.train(trainer := new_trainer(root, 2), root, resume_from_checkpoint=True)
    reader, want = ckpt.Reader(root), trainer.model.state_dict()
    assert reader.read("trainer_state.global_step") == 2

    with ckpt.Store(root) as store, store.save(step=3) as folder:
        trainer.model.save_pretrained(folder, max_shard_size=300)
        assert len(list(folder.glob("*.safetensors"))) > 2
    for number in ("step=2", "step=3"):
        reader.load({"model": (model := new_gpt())}, number=number)
        assert_same(model.state_dict(), want)
    dcp.load(
        {"model": (model := new_gpt()).transformer.state_dict(prefix="transformer.")},
        storage_reader=StorageReader(reader),
    )
    assert_same(model.state_dict(), want)


def test_moments_by_position_get_the_live_names(root):
    job, fresh = Job(None, "by name"), Job(None, "by name").dcp_state()
    job.step(3, torch.ones)
    with ckpt.Saver(root) as saver:
        saver.save({"optimizer": job.optimizer.state_dict()}, step=1)
        dcp.load({"optimizer": fresh["optimizer"]}, storage_reader=StorageReader(saver))
    moments = {name: entry for name, entry in fresh["optimizer"]["state"].items() if entry}
    assert_same(moments, job.dcp_state()["optimizer"]["state"])


@pytest.mark.parametrize("layout", ["by name", "flat", "plain"])
def test_dcps_moments_follow_a_rename(root, layout):
    old, new = Job(root, layout).with_dcp(4, torch.ones), Job(None, layout)
    ckpt.Reader(root).load({"net": new.model, "optimizer": new.optimizer}, rename={"model": "net"})
    assert_same(new.optimizer.state_dict()["state"], old.optimizer.state_dict()["state"])


def test_a_changed_model_warm_starts_from_dcp(root):
    old = torch.nn.ModuleDict({"head": torch.nn.Linear(2, 3)})
    new = torch.nn.ModuleDict({"added": torch.nn.Linear(2, 3), "out": torch.nn.Linear(2, 4)}).double()
    before, after = (torch.optim.Adam(model.parameters()) for model in (old, new))
    old.head(torch.ones(2)).sum().backward()
    before.step()
    weights, moments = get_state_dict(old, before)
    with ckpt.Saver(root) as saver:
        dcp.save({"model": weights, "optimizer": moments}, storage_writer=StorageWriter(saver, step=1))
        options = {"strict": False, "cast": True, "resize": True, "rename": {"model.head": "model.out"}}
        saver.load({"model": new, "optimizer": after}, **options)
    assert after.state[new.out.bias]["exp_avg"].tolist() == [
        *before.state[old.head.bias]["exp_avg"].tolist(),
        0,
    ]
    assert len(after.state) == 2
