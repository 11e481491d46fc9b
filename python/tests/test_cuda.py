"""The CUDA path's logic, against a stand-in for torch.cuda. No GPU is involved."""

import contextlib
import threading
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import ckpt
from ckpt._arrays import cuda
from ckpt._arrays.registry import view
from ckpt._engine import window


class StandIn:
    """Like a GPU, it copies only once a stream is synchronized."""

    def __init__(self) -> None:
        self.calls: list[str] = []
        self.pinned: set[int] = set()
        self.register_status = self.unregister_status = 0
        self.thread = threading.local()
        self.streams = 0
        self.active: Stream | None = None

    def cudaHostRegister(self, address: int, size: int, flags: int) -> int:
        assert threading.current_thread() is not threading.main_thread() and address not in self.pinned
        assert self.thread.device == "cuda:3"
        self.calls.append("register")
        if self.register_status == 0:
            self.pinned.add(address)
        return self.register_status

    def cudaHostUnregister(self, address: int) -> int:
        assert self.thread.device == "cuda:3"
        self.calls.append("unregister")
        if self.unregister_status == 0:
            self.pinned.remove(address)
        return self.unregister_status

    @contextlib.contextmanager
    def stream(self, stream: "Stream") -> Iterator[None]:
        self.active = stream
        yield
        self.active = None


class Stream:
    def __init__(self, device: object) -> None:
        self.waited_for: object = None
        self.queue: list[tuple[torch.Tensor, torch.Tensor]] = []

    def wait_stream(self, other: object) -> None:
        self.waited_for = other

    def synchronize(self) -> None:
        while self.queue:
            torch.ops.aten.copy_(*self.queue.pop(0))


class OnGPU(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    is_cpu, is_cuda, device = False, True, "cuda:3"


@pytest.fixture
def gpu(monkeypatch: pytest.MonkeyPatch) -> StandIn:
    gpu = StandIn()

    def copy(target: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> None:
        assert gpu.active and gpu.active.waited_for == "current" and non_blocking
        gpu.active.queue.append((target, source))

    def new_stream(device):
        gpu.streams += 1
        return Stream(device)

    calls = {"cudart": lambda: gpu, "Stream": new_stream, "stream": gpu.stream}
    calls |= {"is_current_stream_capturing": lambda: False}
    calls |= {"current_stream": lambda _: "current", "set_device": lambda d: setattr(gpu.thread, "device", d)}
    for name, value in calls.items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(torch.Tensor, "copy_", copy)
    return gpu


def on_gpu(value: float, size: int = 4) -> torch.Tensor:
    tensor = torch.full((size,), value).as_subclass(OnGPU)
    assert view(tensor).layout
    return tensor


def test_memory_is_pinned_once_and_again_when_it_grows(root: Path, gpu: StandIn) -> None:
    state = {"w": on_gpu(1.0)}
    with ckpt.Saver(root) as saver:
        saver.load(state)
        saver.wait()
        assert gpu.calls == ["register"]  # ahead of the first save
        saver.save(state, step=1, background=True)
        saver.save({"w": on_gpu(2.0), "large": on_gpu(0.0, 1 << 20)}, step=2)
        for number in (2, 1):
            saver.load(state, number=number)
            assert state["w"].tolist() == [number] * 4
    assert gpu.calls == ["register", "unregister"] * 2 and gpu.streams == 1


def test_a_range_that_stays_pinned_is_never_mapped_again(root, gpu):
    gpu.unregister_status = 2
    with ckpt.Saver(root) as saver:
        for step in range(1, 4):
            saver.save({"w": on_gpu(1.0, step << 20)}, step=step)
    maps = [line.split()[0].partition("-")[0] for line in Path("/proc/self/maps").read_text().splitlines()]
    assert len(gpu.pinned) == 3 and gpu.pinned <= {int(start, 16) for start in maps}


def test_a_resume_does_not_grow_the_memory_for_padding(root, gpu):
    for total in (1, 3):
        gpu.calls.clear()
        with ckpt.Saver(root) as saver:
            list(saver.steps({"w": [on_gpu(0.0, 1 << 14) for _ in range(600)]}, total))
    assert gpu.calls == ["register", "unregister"]


def test_memory_is_pinned_only_while_the_trainer_waits(root, gpu):
    """Another thread's call to CUDA would break a graph that a step captures."""
    with ckpt.Saver(root) as saver:
        for _ in saver.steps({"w": on_gpu(0.0)}, 3):
            before = list(gpu.calls)
            for thread in threading.enumerate():
                if thread.name == "ckpt-reserve":
                    thread.join()
            assert gpu.calls == before
        assert before == ["register"]


def test_the_generators_of_all_gpus_come_back(root, monkeypatch):
    states = [torch.tensor([i], dtype=torch.uint8) for i in range(3)]
    calls = {"is_initialized": lambda: True, "is_available": lambda: True, "device_count": lambda: 3}
    calls |= {"get_rng_state": lambda: states[0], "get_rng_state_all": lambda: states}
    for name, value in (calls | {"set_rng_state": lambda new, i=0: states[i].copy_(new)}).items():
        monkeypatch.setattr(torch.cuda, name, value)
    with ckpt.Saver(root) as saver:
        saver.save({}, step=1)
        states[2] += 5
        saver.load({}, generators=True)
    assert torch.cat(states).tolist() == [0, 1, 2]


def test_memory_that_cannot_be_pinned_still_works(
    root: Path, gpu: StandIn, caplog: pytest.LogCaptureFixture
) -> None:
    gpu.register_status = 2
    state = {"w": on_gpu(0.0)}
    with ckpt.Saver(root) as saver:
        saver.save({"w": on_gpu(1.0)}, step=1)
        saver.load(state)
    assert state["w"].tolist() == [1] * 4
    assert gpu.calls == ["register"] and "cannot pin" in caplog.text


def test_a_late_copy_follows_the_steps_end(root, gpu, monkeypatch):
    monkeypatch.setattr(OnGPU, "detach", lambda self: torch.Tensor.detach(self).as_subclass(OnGPU))
    weight = on_gpu(0.0, 1 << 15)
    optimizer = torch.optim.SGD([weight], foreach=False)
    with ckpt.Saver(root) as saver:
        for _ in saver.steps({"w": weight, "optimizer": optimizer}, 6, every=1, overlap=True):
            optimizer.step()
            weight += 1
        assert saver._session.host.late_copy and gpu.streams == 1
    assert [ckpt.Reader(root).read("w", n).unique().item() for n in range(1, 7)] == [1, 2, 3, 4, 5, 6]


def test_a_load_in_place_pins_only_its_window(root, gpu, monkeypatch):
    monkeypatch.setattr(window, "SLOT_SIZE", 1 << 18)
    state = {"w": on_gpu(0.0, 1 << 21)}
    with ckpt.Saver(root) as saver:
        saver.save({"w": torch.arange(1 << 21).float()}, step=1)
    monkeypatch.setattr(OnGPU, "detach", lambda self: self)
    monkeypatch.setattr(OnGPU, "__getitem__", lambda *a: torch.Tensor.__getitem__(*a).as_subclass(OnGPU))
    with ckpt.Saver(root) as saver:
        saver.load(state, in_place=True)
        assert gpu.calls == ["register"] and saver._session.host.memory.size == 2 << 20
    assert torch.equal(state["w"], torch.arange(1 << 21).float())


def test_a_failed_copy_leaves_none_running(gpu: StandIn) -> None:
    first, broken = torch.zeros(4), SimpleNamespace(is_cuda=True, device="cuda:1")
    with pytest.raises(AttributeError):
        cuda.copy([(first, on_gpu(1.0)), (broken, first)], {})
    assert first.tolist() == [1] * 4
