"""Trains with Lightning. Kill it, and run it again: it ends with the weights of an unbroken run.

python examples/lightning/train.py runs/lightning --devices 2
python examples/lightning/train.py runs/sharded --devices 2 --shard
"""

import argparse

import lightning
import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, TensorDataset

import ckpt.lightning


class Model(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = torch.nn.Sequential(
            torch.nn.Linear(8, 32), torch.nn.BatchNorm1d(32), torch.nn.Dropout(0.1), torch.nn.Linear(32, 1)
        )

    def configure_model(self) -> None:
        if self.device_mesh is not None:
            fully_shard(self.layers, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return torch.nn.functional.mse_loss(self.layers(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=0.01)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("root")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--shard", action="store_true", help="use FSDP2 in place of DDP")
    options = parser.parse_args()

    lightning.seed_everything(0)
    inputs = torch.randn(512, 8)
    loader = DataLoader(TensorDataset(inputs, inputs.sum(1, keepdim=True)), batch_size=16, shuffle=True)
    model = Model()
    sharding = ModelParallelStrategy(data_parallel_size=options.devices, tensor_parallel_size=1)

    checkpoint = ckpt.lightning.Checkpoint(options.root, every=7, keep=ckpt.Keep(last=3))
    trainer = lightning.Trainer(
        callbacks=[checkpoint],
        strategy=sharding if options.shard else "auto",
        max_epochs=options.epochs,
        devices=options.devices,
        logger=False,
    )
    trainer.fit(model, loader)
    print("sum of the weights", sum(float(p.detach().sum()) for p in model.parameters()))
