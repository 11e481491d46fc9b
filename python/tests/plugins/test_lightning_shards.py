"""ckpt.lightning under ModelParallelStrategy."""

import math
import signal
from functools import partial

import jobs
import lightning
import pytest
import rig
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import ModelParallelStrategy
from test_lightning import Noisy
from test_poison import after_step
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader

import ckpt.lightning

pytestmark = pytest.mark.filterwarnings("ignore")


def whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().clone()


class Model(lightning.LightningModule):
    """Tensor parallelism leaves its norm as it is, and each rank has its own statistics there."""

    def __init__(self, crash_at=None, is_manual=False):
        super().__init__()
        layers = torch.nn.Linear(4, 6), torch.nn.Tanh(), torch.nn.Linear(6, 3), torch.nn.BatchNorm1d(3)
        self.layers = torch.nn.Sequential(*layers, torch.nn.Dropout(0.2))
        self.crash_at, self.first_step, self.automatic_optimization = crash_at, None, not is_manual

    def configure_model(self):
        mesh = self.device_mesh
        if mesh is not None and mesh["tensor_parallel"].size() > 1:
            plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
            parallelize_module(self.layers, mesh["tensor_parallel"], plan)
        if mesh is not None and mesh["data_parallel"].size() > 1:
            fully_shard(self.layers[0], mesh=mesh["data_parallel"])
            fully_shard(self.layers, mesh=mesh["data_parallel"])

    def training_step(self, batch):
        self.first_step = self.global_step if self.first_step is None else self.first_step
        if self.global_step == self.crash_at:
            raise ZeroDivisionError
        loss = (self.layers(batch) - 1 + self.layers[3].running_mean.clone()).square().mean()
        if self.automatic_optimization:
            return loss
        self.manual_backward(loss)
        for optimizer in self.optimizers()[: 1 + self.global_step % 2]:  # the second one accumulates
            optimizer.step()
            optimizer.zero_grad()
        return None

    def validation_step(self, batch):
        self.log("score", self.layers(batch).mean(), sync_dist=True)

    def configure_optimizers(self):
        if not self.automatic_optimization:
            return [
                torch.optim.Adam(part.parameters(), lr=0.05) for part in (self.layers[0], self.layers[2:])
            ]
        optimizer = torch.optim.Adam(self.parameters(), lr=0.05, foreach=False)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


class Average(lightning.Callback):
    """Its state is sharded too, and has no names."""

    weight = None

    def on_train_batch_end(self, trainer, model, *_):
        now = model.layers[0].weight.detach()
        self.weight = now.clone() if self.weight is None else self.weight.lerp(now, 0.5)

    def state_dict(self):
        return {"weight": self.weight}

    def load_state_dict(self, state):
        self.weight = state["weight"]


def fit(root, mesh, epochs=3, *, every=1, ckpt_path=None, full=False, **options):
    """mesh has the sizes for data and for tensors. Without it, nothing is sharded."""
    lightning.seed_everything(0, verbose=False)
    model, average = Model(**options), Average()
    strategy = mesh and ModelParallelStrategy(*mesh, save_distributed_checkpoint=not full)
    trainer = lightning.Trainer(
        callbacks=[average, *([ckpt.lightning.Checkpoint(root, every=every)] if root else [])],
        enable_checkpointing=bool(root),
        strategy=strategy or "auto",
        devices=dist.get_world_size() if dist.is_initialized() else 1,
        accelerator="cpu",
        max_epochs=epochs,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, DataLoader(Noisy(), 2, shuffle=True), DataLoader(Noisy(), 6), ckpt_path=ckpt_path)
    return model, average


def result(model, average):
    moments = [entry["exp_avg"] for each in model.trainer.optimizers for entry in each.state.values()]
    return [whole(tensor).tolist() for tensor in (*model.state_dict().values(), *moments, average.weight)]


def resume(root, mesh, crashes, **options):
    """The unbroken run has no plug-in, which must change nothing."""
    want = result(*fit(None, mesh, **options))
    for step in crashes:
        with pytest.raises(ZeroDivisionError):
            fit(root, mesh, crash_at=step, **options)
    got = fit(root, mesh, **options)
    assert got[0].first_step == crashes[-1]
    assert result(*got) == want == result(*fit(root, mesh, **options))


@pytest.mark.parametrize(
    ("mesh", "options"),
    [
        ((2, 1), {}),
        pytest.param((1, 2), {"full": True}, marks=pytest.mark.long),
        pytest.param((2, 2), {}, marks=pytest.mark.long),
        pytest.param((2, 1), {"is_manual": True}, marks=pytest.mark.long),
    ],
    ids=str,
)
def test_resumes_exactly(root, mesh, options):
    jobs.succeed(partial(resume, root, mesh, (1, 3, 7), **options), math.prod(mesh))


def load_elsewhere(root, mesh, epochs):
    """The run has finished, so it ends with what it has loaded."""
    stored = ckpt.Reader(root).read("", rank=0)
    model, average = fit(root, mesh, epochs, every=None)
    assert model.first_step is None
    moments = [entry["exp_avg"] for entry in stored["optimizer_states"][0]["state"].values()]
    want = *stored["state_dict"].values(), *moments, stored["callbacks"]["Average"]["weight"]
    assert result(model, average) == [tensor.tolist() for tensor in want]
    assert fit(root, mesh, epochs + 1, every=None)[0].first_step == stored["global_step"]


@pytest.mark.long
def test_resumes_on_other_ranks_and_meshes(root):
    jobs.succeed(partial(fit, root, (2, 1), 1, every=None), 2)
    for epochs, (mesh, size) in enumerate([((1, 2), 2), ((3, 1), 3), (None, 1)], start=1):
        jobs.succeed(partial(load_elsewhere, root, mesh, epochs), size)


def paths(tree, prefix=""):
    items = tree.items() if isinstance(tree, dict) else enumerate(tree) if isinstance(tree, list) else None
    if items is None:
        return {prefix: getattr(tree, "shape", None)}
    return {path: shape for key, item in items for path, shape in paths(item, f"{prefix}.{key}").items()}


def train_and_write(root, mesh, weights):
    jobs.write_weights(fit(root, mesh, 1, every=None)[0], weights)


def test_stores_shards_under_the_paths_of_one_device(tmp_path, root):
    jobs.succeed(partial(train_and_write, root, (2, 1), tmp_path / "want"), 2)
    fit(tmp_path / "alone", None, 1, every=None)
    for key in ("state_dict", "optimizer_states", "callbacks", "lr_schedulers"):
        assert paths(ckpt.Reader(root).read(key)) == paths(ckpt.Reader(tmp_path / "alone").read(key))
    names = rig.stored_names(root, 1)
    assert sum(name.startswith("state_dict.layers.0.weight") for name in names) == 2
    assert names.count("optimizer_states.0.state.0.step") == 1
    ckpt.Reader(root).load({"state_dict": (model := Model())})
    jobs.write_weights(model, tmp_path / "got")
    jobs.assert_same_weights(tmp_path / "got", tmp_path / "want")
    exported = [
        sorted(ckpt.Reader(each).export(tmp_path / f"{each.name}.safetensors", match="*state_dict.*").tensors)
        for each in (root, tmp_path / "alone")
    ]
    assert exported[0] == exported[1]


def take_over(root, folder):
    first = fit(None, (2, 1), 1)[0]
    first.trainer.save_checkpoint(folder)
    assert fit(root, (2, 1), 2, ckpt_path=folder, every=None)[0].first_step == 3
    last = fit(root, (2, 1), 3, ckpt_path=folder, every=None)[0]
    assert last.first_step == 6
    last.trainer.save_checkpoint(folder)


@pytest.mark.long
def test_takes_over_from_lightnings_own_folder(tmp_path, root):
    jobs.succeed(partial(take_over, root, tmp_path / "theirs"), 2)


def keep_a_slice(root):
    Average.state_dict = lambda self: {"weight": None if self.weight is None else self.weight[:, :2]}
    with pytest.raises(ckpt.UsageError, match=r"callbacks\.Average\.weight is sharded as no weight is"):
        fit(root, (2, 1), every=100, crash_at=1)


def leave_a_weight_to_each_rank(root):
    def shard_one_layer(self):
        fully_shard(self.layers[0], mesh=self.device_mesh["data_parallel"])

    def make_experts(self):
        self.layers[2].weight.data += dist.get_rank()

    for configure, mesh, crash_at in ((shard_one_layer, (2, 1), 1), (make_experts, (1, 2), 0)):
        Model.configure_model = configure
        with pytest.raises(ckpt.UsageError, match=r"layers\.2\.\w+ differs among the ranks"):
            fit(root, mesh, crash_at=crash_at)


def test_weights_that_would_be_stored_for_one_rank_only_are_refused(root):
    jobs.succeed(partial(leave_a_weight_to_each_rank, root), 2)
    assert not rig.stored_steps(root)


@pytest.mark.long
def test_a_tensor_that_no_load_could_shard_is_refused_after_the_first_step(root):
    jobs.succeed(partial(keep_a_slice, root), 2)


def diverge(root):
    after_step(3, lambda weight, _: weight.to_local().fill_(math.nan if dist.get_rank() else 1))
    with pytest.raises(ckpt.DivergedError, match="the last healthy step is 2"):
        fit(root, (2, 1))
    assert fit(root, (2, 1))[0].first_step == 2


def drift(root):
    after_step(6, lambda weight, _: weight.add_(1000 * (dist.get_rank() == 0)))
    fit(root, (1, 3), 1, every=None)


@pytest.mark.long
def test_health_sees_each_shard_and_compares_replicas(tmp_path, root):
    jobs.succeed(partial(diverge, tmp_path / "diverged"), 2)
    jobs.succeed(partial(drift, root), 3)
    assert "layers.3.bias differs on rank 0" in ckpt.Reader(root).list()[-1].unhealthy
    assert ckpt.Reader(root).read("state_dict.layers.3.bias").max() < 500


@pytest.mark.long
def test_killed_example_ends_as_an_unbroken_one(tmp_path, root):
    want, got, options = tmp_path / "want", tmp_path / "got", ("--devices=2", "--shard", "--epochs=6")
    jobs.succeed(partial(jobs.run_example, "lightning", want, tmp_path / "unbroken", *options), 2)
    example = partial(jobs.run_example, "lightning", got, root, *options)
    assert jobs.run(example, 2, before=jobs.Signal(signal.SIGTERM, 10, rank=1)) == [75, 75]
    assert rig.stored_steps(root) == [7, 10]
    jobs.kill_at_random(example, root, 2, kills=2, steps=(15, 30))
    jobs.assert_same_weights(got, want)
