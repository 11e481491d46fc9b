"""Imports of what DCP and Lightning write."""

import os
import subprocess
from functools import partial

import jobs
import lightning
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import ckpt

assert_same = partial(torch.testing.assert_close, rtol=0, atol=0)


def run_import(*args):
    command = [os.environ.get("CKPT_BIN", "ckpt"), "import", *args]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def trained(seed, wrap=lambda model: model):
    """The gradients are given, so that they do not depend on the number of ranks."""
    torch.manual_seed(seed)
    model = wrap(torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.Linear(5, 1)))
    optimizer = torch.optim.Adam(model.parameters(), lr=seed + 0.5)
    for parameter in model.parameters():
        parameter.grad = parameter.detach() * 2
    optimizer.step()
    return model, optimizer


CUBE = torch.arange(5 * 7 * 3.0).view(5, 7, 3)
CUTS = [(Shard(0), Shard(1)), (Shard(2), Shard(2)), (Replicate(), Shard(1)), (Replicate(), Replicate())]


def save_on_four_ranks(folder):
    model, optimizer = get_state_dict(*trained(0, fully_shard))
    mesh = init_device_mesh("cpu", (2, 2))
    cubes = [distribute_tensor(CUBE, mesh, cut) for cut in CUTS]
    state = {"model": model, "optimizer": optimizer, "cubes": cubes, "step": 7}
    dcp.save(state, checkpoint_id=folder / "together")
    dcp.save(state, checkpoint_id=folder / "apart", use_collectives=False)


def load_shards(root):
    model, optimizer = trained(1, fully_shard)
    with ckpt.Saver(root) as saver:
        saver.load({"model": model, "optimizer": optimizer})
    want_model, want_optimizer = trained(0, fully_shard)
    for got, want in zip(model.parameters(), want_model.parameters(), strict=True):
        assert_same(got.to_local(), want.to_local())
        assert_same(
            optimizer.state[got]["exp_avg"].to_local(), want_optimizer.state[want]["exp_avg"].to_local()
        )


def test_a_dcp_folder_sharded_in_any_way_fills_a_model_on_other_ranks(root, tmp_path):
    jobs.succeed(partial(save_on_four_ranks, tmp_path), 4)
    want_model, want_optimizer = trained(0)
    for folder in (tmp_path / "together", tmp_path / "apart"):
        assert run_import(root, folder).stderr == ""
        model, optimizer = trained(1)
        state = {"model": model, "optimizer": optimizer, "cubes": None}
        assert ckpt.Reader(root).load(state).step == 7
        assert_same(state["cubes"], [CUBE] * len(CUTS))
        assert_same(model.state_dict(), want_model.state_dict())
        assert_same(optimizer.state_dict(), want_optimizer.state_dict())
    jobs.succeed(partial(load_shards, root), 2)

    for lost, cause in [
        ("apart/__3.metadata", "leave a gap"),
        ("together/__2_0.distcp", "incomplete"),
        ("together/.metadata", "did not finish"),
    ]:
        (tmp_path / lost).unlink()
        assert cause in run_import(root, (tmp_path / lost).parent).stderr
    assert len(ckpt.Reader(root).list()) == 2


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_optimizer_that_dcp_saved_by_position_loads(root, tmp_path):
    model, want = trained(0)
    fresh = torch.optim.SGD(model.parameters(), lr=0.25)
    dcp.save({"adam": want.state_dict(), "sgd": fresh.state_dict()}, checkpoint_id=tmp_path / "dcp")
    assert run_import(root, tmp_path / "dcp").stderr == ""
    state = {"adam": trained(1)[1], "sgd": torch.optim.SGD(model.parameters(), lr=1)}
    ckpt.Reader(root).load(state)
    assert_same(state["adam"].state_dict(), want.state_dict())
    assert state["sgd"].state_dict() == fresh.state_dict()


class Net(lightning.LightningModule):
    def __init__(self, width=4):
        super().__init__()
        self.save_hyperparameters()
        self.layers = torch.nn.Sequential(torch.nn.Linear(2, width), torch.nn.BatchNorm1d(width))

    def training_step(self, batch):
        loss = self.layers(batch).exp().mean()
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        return [optimizer], [torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 5])]


def fit_and_import(root, folder):
    best = lightning.pytorch.callbacks.ModelCheckpoint(folder, monitor="loss", save_last=True)
    trainer = lightning.Trainer(max_epochs=2, callbacks=[best], logger=False, enable_progress_bar=False)
    trainer.fit(Net(), torch.utils.data.DataLoader(torch.randn(8, 2), batch_size=4))
    want = torch.load(folder / "last.ckpt")
    torch.save(want, folder / "older.ckpt", _use_new_zipfile_serialization=False)
    for name in ("last.ckpt", "older.ckpt"):
        assert run_import(root, folder / name).stderr == ""
        got = dict.fromkeys(want)
        assert ckpt.Reader(root).load(got).step == want["global_step"]
        assert repr(got) == repr(want)
        net = Net()
        optimizers = net.configure_optimizers()[0]
        ckpt.Reader(root).load({"state_dict": net, "optimizer_states": optimizers})
        assert_same(net.state_dict(), want["state_dict"])
        assert_same([optimizers[0].state_dict()], want["optimizer_states"])


def test_a_checkpoint_of_lightning_comes_back_bit_for_bit(root, tmp_path):
    jobs.succeed(partial(fit_and_import, root, tmp_path))
