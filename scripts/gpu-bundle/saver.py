"""Checks that ckpt.Saver saves and loads CUDA tensors exactly, and times its stall."""

import argparse
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

import ckpt
from ckpt._arrays.registry import checksums
from ckpt._arrays.torch import count_not_finite


def check_order_and_layouts(saver: ckpt.Saver, device: torch.device) -> None:
    """A save must see the work queued before it, and none that follows."""
    busy = torch.ones(2048, 2048, device=device)
    state = {
        "flat": torch.zeros(1 << 22, device=device),
        "strided": torch.zeros(300, 500, dtype=torch.bfloat16, device=device).t(),
        "scalar": torch.zeros((), device=device),
        "empty": torch.zeros(0, device=device),
    }
    for step in range(1, 5):
        for _ in range(50 if device.type == "cuda" else 0):
            torch.mm(busy, busy)
        for tensor in state.values():
            tensor.fill_(step)
        saver.save(state, step=step, background=step % 2 == 0)
        drawn = torch.rand(4, device=device)
        for tensor in state.values():
            tensor.fill_(-1)
        saver.load(state, generators=True)
        assert all(bool((tensor == step).all()) for tensor in state.values()), f"step {step} differs"
        assert torch.equal(torch.rand(4, device=device), drawn), "the generator differs"


def check_fresh_optimizer(saver: ckpt.Saver, device: torch.device) -> None:
    weights = [torch.ones(8, device=device, requires_grad=True) for _ in range(2)]
    saved, loaded = (torch.optim.AdamW([weight], fused=True) for weight in weights)
    weights[0].grad, weights[1].grad = torch.ones(2, 8, device=device)
    saved.step()
    saver.save({"w": weights[0], "optimizer": saved}, step=5)
    saver.load({"w": weights[1], "optimizer": loaded})
    weights[1].grad = torch.ones(8, device=device)
    saved.step()
    loaded.step()
    assert torch.equal(*weights), "the optimizer differs"


def check_accumulation_and_graph(saver: ckpt.Saver, device: torch.device) -> None:
    """A rollback in mid-accumulation must reach the tensors whose addresses a captured step has."""
    on_gpu = device.type == "cuda"
    model = torch.nn.Linear(8, 8, device=device)
    optimizer = torch.optim.Adam(model.parameters(), lr=torch.tensor(0.1, device=device), capturable=on_gpu)
    state: dict[str, Any] = {"model": model, "optimizer": optimizer, "late": None}
    model(torch.ones(8, device=device)).sum().backward()
    optimizer.step()
    step: Callable[[], object] = optimizer.step
    if on_gpu:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            optimizer.step()
        step = graph.replay
    model(torch.ones(8, device=device)).square().sum().backward()
    saver.save(state | {"late": torch.ones(2, device=device)}, step=5)
    step()
    want = model.weight.clone()
    model.zero_grad(set_to_none=False)
    saver.load(state)
    step()
    assert torch.equal(model.weight, want), "the captured step differs"
    assert state["late"] is not None and state["late"].device == want.device, "a late tensor has moved"


def check_changed_model(saver: ckpt.Saver, device: torch.device) -> None:
    """The copies are strided and convert, and a meta model goes to the default device."""
    old = torch.nn.Linear(300, 500, device=device)
    optimizer = torch.optim.AdamW(old.parameters(), fused=True)
    old(torch.ones(300, device=device)).sum().backward()
    optimizer.step()
    saver.save({"model": old, "optimizer": optimizer}, step=5)
    for built_on in (device, "meta"):
        new = torch.nn.Linear(310, 520, dtype=torch.bfloat16, device=built_on)
        follower = torch.optim.AdamW(new.parameters(), fused=True)
        with device:
            saver.load({"model": new, "optimizer": follower}, cast=True, resize=True)
        moment, want = (
            follower.state[new.weight]["exp_avg"],
            optimizer.state[old.weight]["exp_avg"].bfloat16(),
        )
        assert torch.equal(new.weight[:500, :300], old.weight.bfloat16()), "the resized weights differ"
        assert 0 < new.weight[500:].abs().max() < 0.1, "the new rows are not initialized"
        assert torch.equal(moment, torch.nn.functional.pad(want, (0, 10, 0, 20))), (
            "the resized moments differ"
        )
        new(torch.ones(310, dtype=torch.bfloat16, device=device)).sum().backward()
        follower.step()


def check_other_gpus(saver: ckpt.Saver) -> None:
    """The generator of a GPU that is not the current one must come back too."""
    for index in range(1, torch.cuda.device_count()):
        saver.save({}, step=5)
        drawn = torch.rand(4, device=index)
        saver.load({}, generators=True)
        assert torch.equal(torch.rand(4, device=index), drawn), f"the generator of GPU {index} differs"


def check_health(saver: ckpt.Saver, device: torch.device) -> None:
    """The checksums of replicas, and the look at a loaded model, run on the device."""
    weight = torch.randn(1000, 333).to(torch.bfloat16)
    layouts = [weight, weight.t(), weight[1:, 1:], weight[0, :5]]
    assert checksums([tensor.to(device) for tensor in layouts]) == checksums(layouts), "the checksums differ"
    model = torch.nn.Linear(8, 8, device=device)
    model.bias.data[0] = -torch.inf
    assert list(count_not_finite(model.parameters())) == [(0, 0, 0), (0, 1, 8)], "it was not counted"
    saved = saver.save({"poisoned": model}, step=5)
    assert saved and saved.diverged, "the infinity was not found"


def time_stall(saver: ckpt.Saver, device: torch.device, mib: int) -> None:
    state = {str(i): torch.ones(mib << 12, device=device) for i in range(64)}
    for step in (6, 7):  # the first allocates and pins
        saver.wait()
        begin = time.perf_counter()
        saver.save(state, step=step, background=True)
        seconds = time.perf_counter() - begin
        print(f"stall for {mib} MiB: {seconds:.3f} s, {mib / 1024 / seconds:.1f} GiB/s")
    assert device.type != "cuda" or saver._session.host.memory._mapping.pinned, "the memory is not pinned"


def check_overlap(root: str, device: torch.device) -> None:
    """A late copy must see the step before it, and none of the next."""
    busy = torch.ones(2048, 2048, device=device)
    flat, strided = torch.zeros(1 << 22, device=device), torch.zeros(300, 500, device=device).t()
    optimizer = torch.optim.SGD([flat, strided], lr=1)
    with ckpt.Saver(root) as saver:
        for _ in saver.steps({"w": [flat, strided], "optimizer": optimizer}, 8, every=1, overlap=True):
            for _ in range(50 if device.type == "cuda" else 0):
                torch.mm(busy, busy)
            flat.grad, strided.grad = -torch.ones_like(flat), -torch.ones_like(strided)
            optimizer.step()
        assert saver._session.host.late_copy, "nothing was copied late"
    reader = ckpt.Reader(root)
    for step in range(1, 9):
        assert all(bool((w == step).all()) for w in reader.read("w", f"step={step}")), f"step {step} differs"


def time_beside_dcp(root: str, device: torch.device, mib: int) -> None:
    """Times the stall of an overlapped save, and checks and times a load in place."""
    weights = {str(i): torch.randn(mib << 12, device=device) for i in range(64)}
    optimizer, ended, stall = torch.optim.SGD(weights.values()), 0.0, 0.0
    with ckpt.Saver(f"{root}/ckpt", keep=ckpt.Keep(last=1)) as saver:
        for _ in saver.steps(weights | {"optimizer": optimizer}, 6, every=1, overlap=True):
            stall = time.perf_counter() - ended
            optimizer.step()
            saver.wait()
            ended = time.perf_counter()
    begin = time.perf_counter()
    saving = dcp.async_save(weights, checkpoint_id=f"{root}/dcp", no_dist=True)
    print(f"stall with overlap: {stall:.4f} s; DCP: {time.perf_counter() - begin:.4f} s")
    assert isinstance(saving, Future)
    saving.result()

    loads: dict[str, Callable[[dict[str, Any]], object]] = {
        "in place": lambda state: ckpt.Reader(f"{root}/ckpt").load(state, in_place=True),
        "with DCP": lambda state: dcp.load(state, checkpoint_id=f"{root}/dcp", no_dist=True),
    }
    for name, load in loads.items():
        state = {key: torch.zeros_like(weight) for key, weight in weights.items()}
        begin = time.perf_counter()
        load(state)
        print(f"load {name}: {time.perf_counter() - begin:.3f} s")
        assert all(torch.equal(state[key], weights[key]) for key in state), f"the load {name} differs"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--mib", type=int, default=1024)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=".") as root, ckpt.Saver(root, keep=ckpt.Keep(last=1)) as saver:
        check_order_and_layouts(saver, args.device)
        check_fresh_optimizer(saver, args.device)
        check_accumulation_and_graph(saver, args.device)
        check_changed_model(saver, args.device)
        check_other_gpus(saver)
        check_health(saver, args.device)
        time_stall(saver, args.device, args.mib)
    with tempfile.TemporaryDirectory(dir=".") as root:
        check_overlap(f"{root}/overlap", args.device)
        time_beside_dcp(root, args.device, args.mib)


if __name__ == "__main__":
    main()
