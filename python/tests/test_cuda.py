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


class StandIn:
    """Like a GPU, it copies only once a stream is synchronized."""

    def __init__(self) -> None:
        self.calls: list[str] = []
        self.pinned: set[int] = set()
        self.register_status = 0
        self.active: Stream | None = None

    def cudaHostRegister(self, address: int, size: int, flags: int) -> int:
        assert threading.current_thread() is not threading.main_thread() and not self.pinned
        self.calls.append("register")
        if self.register_status == 0:
            self.pinned.add(address)
        return self.register_status

    def cudaHostUnregister(self, address: int) -> None:
        self.calls.append("unregister")
        self.pinned.remove(address)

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
        for target, source in self.queue:
            torch.ops.aten.copy_(target, source)


class OnGPU(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    is_cpu, is_cuda = False, True


@pytest.fixture
def gpu(monkeypatch: pytest.MonkeyPatch) -> StandIn:
    gpu = StandIn()

    def copy(target: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> None:
        assert gpu.active and gpu.active.waited_for == "current" and non_blocking
        gpu.active.queue.append((target, source))

    calls = {"cudart": lambda: gpu, "Stream": Stream, "stream": gpu.stream}
    for name, value in (
        calls | {"current_stream": lambda _: "current", "set_device": lambda _: None}
    ).items():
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
    assert gpu.calls == ["register", "unregister"] * 2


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


def test_a_failed_copy_leaves_none_running(gpu: StandIn) -> None:
    first, broken = torch.zeros(4), SimpleNamespace(is_cuda=True, device="cuda:1")
    with pytest.raises(AttributeError):
        cuda.copy([(first, on_gpu(1.0)), (broken, first)])
    assert first.tolist() == [1] * 4
