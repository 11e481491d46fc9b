"""Saves whose copy runs during the next step hold the bytes of their own step, or fail."""

import threading
import time

import pytest
import torch
from rig import read_line, stored_steps, wait_until
from torch.optim.optimizer import register_optimizer_step_pre_hook

import ckpt
from ckpt._arrays.memory import Memory
from ckpt._engine import late_copy
from ckpt._state.stillness import Stance

WIDTH = 160  # the weights are large enough to be copied late


class Slow:
    """Holds each late copy back until the step has done its worst, or the optimizer waits."""

    def __init__(self, monkeypatch):
        self.copies = 0
        self.go = threading.Event()
        write = Memory.write

        def slow_write(memory, *args):
            if not self.go.wait(0.05):
                self.go.set()
            self.copies += 1
            write(memory, *args)

        monkeypatch.setattr(Memory, "write", slow_write)


@pytest.fixture
def slow(monkeypatch):
    return Slow(monkeypatch)


def make_state(optimizer=torch.optim.AdamW, first=None):
    torch.manual_seed(0)
    layers = [
        first or torch.nn.Linear(WIDTH, WIDTH),
        torch.nn.BatchNorm1d(WIDTH),
        torch.nn.Linear(WIDTH, WIDTH),
    ]
    model = torch.nn.Sequential(*layers)
    return {"model": model, "optimizer": optimizer(model.parameters(), lr=0.1)}


def tensors_of(state):
    found = {f"model.{name}": tensor for name, tensor in state["model"].state_dict().items()}
    for name, parameter in state["model"].named_parameters():
        for key, tensor in state["optimizer"].state.get(parameter, {}).items():
            found[f"optimizer.state.model.{name}.{key}"] = tensor
    return {path: tensor.clone() for path, tensor in found.items()}


def train(root, slow, state, before=lambda step: None, *, inputs=None, closure=False, total=7, **options):
    """Checks every checkpoint against its step, and returns their steps."""
    model, optimizer, wanted = state["model"], state["optimizer"], {}

    def passes():
        optimizer.zero_grad()
        model(torch.randn(4, WIDTH) if inputs is None else inputs).square().mean().backward()

    with ckpt.Saver(root, **options) as saver:
        for step in saver.steps(state, total, every=1, overlap=True):
            before(step)
            if closure:
                optimizer.step(passes)
            else:
                passes()
                optimizer.step()
            wanted[step + 1] = tensors_of(state)
            slow.go.clear()
    reader = ckpt.Reader(root)
    for checkpoint in reader.list():
        for path, tensor in wanted[checkpoint.step].items():
            assert torch.equal(reader.read(path, checkpoint.number), tensor), (checkpoint.step, path)
    return stored_steps(root)


@pytest.mark.parametrize("options", [{}, {"closure": True}, {"incremental": True, "cache_dir": "cache"}])
def test_each_save_has_the_bytes_of_its_step(root, slow, options, monkeypatch):
    monkeypatch.chdir(root.parent)
    assert train(root, slow, make_state(), **options) == [1, 2, 3, 4, 5, 6, 7]
    assert slow.copies == 6 * 6  # after the first step, two weights and their moments


def test_a_hook_that_writes_runs_after_the_wait(root, slow):
    state = make_state()
    weight = state["model"][0].weight
    handle = register_optimizer_step_pre_hook(lambda *_: (weight.data.add_(1), None)[1])
    try:
        for closure in (False, True):
            assert len(train(root / str(closure), slow, state, closure=closure, total=4)) == 4
    finally:
        handle.remove()
    assert slow.copies == 2 * 3 * 6


def test_optimizers_that_step_in_the_backward_pass_wait(root, slow):
    state = make_state(torch.optim.SGD)
    for parameter in state["model"].parameters():
        own = torch.optim.SGD([parameter], lr=0.1)
        parameter.register_post_accumulate_grad_hook(lambda _, own=own: (own.step(), own.zero_grad())[1])
    assert len(train(root, slow, state, total=4)) == 4 and slow.copies


def counted(weight):
    with torch.no_grad():
        weight.add_(1)


def uncounted(weight):
    weight.data.add_(1)


def one_element(weight):
    weight.data[3, 5] += 1


def offloaded(weight):
    weight.data = weight.data + 1


def freed(weight):
    values, storage = weight.detach().clone(), weight.untyped_storage()
    storage.resize_(0)
    time.sleep(0.1)
    storage.resize_(values.nbytes)
    weight.data.copy_(values + 1)


@pytest.mark.parametrize("write", [counted, uncounted, one_element, offloaded])
def test_a_writer_in_every_step_has_its_tensor_copied_at_once(root, slow, write):
    state = make_state()
    assert len(train(root, slow, state, lambda _: write(state["model"][0].weight), total=4)) == 4
    assert slow.copies == 3 * 3


@pytest.mark.parametrize(
    ("write", "when"), [(counted, 5), (uncounted, 5), (offloaded, 5), (freed, 5), (one_element, 3)]
)
def test_a_rare_writer_fails_one_save(root, slow, write, when, caplog):
    state = make_state()
    steps = train(root, slow, state, lambda step: step == when and write(state["model"][0].weight))
    assert steps == [step for step in range(1, 8) if step != when]
    assert "model.0.weight changed before the optimizer's step" in caplog.text


def test_a_writer_that_undoes_its_write_has_its_tensor_copied_at_once(root, slow):
    state = make_state()
    weight = state["model"][0].weight

    def adversarial_pass(_):
        before = weight.data.clone()
        one_element(weight)
        state["model"](torch.randn(4, WIDTH)).sum().backward()
        weight.data.copy_(before)

    assert len(train(root, slow, state, adversarial_pass, total=4)) == 4
    assert slow.copies == 3 * 3


def test_a_strided_tensor_is_sampled_too():
    weight = torch.randn(8, 8, 3, 3).to(memory_format=torch.channels_last)
    stance = Stance(weight, weight)
    stance.take_sample()
    assert not stance.differs_from(weight.contiguous())
    uncounted(weight)
    assert stance.differs_from(weight.contiguous())


def test_a_save_commits_while_the_trainer_hangs(root, slow, monkeypatch):
    monkeypatch.setattr(late_copy, "_LEAST_PATIENCE", 0.05)
    barrier = threading.Lock()
    barrier.acquire()

    def evaluator():
        wait_until(lambda: 3 in stored_steps(root))
        barrier.release()

    def hang(step):
        if step == 3:
            threading.Thread(target=evaluator).start()
            assert barrier.acquire(timeout=60)

    assert len(train(root, slow, make_state(), hang, total=4)) == 4


def test_a_spoiled_save_is_made_up_for_at_the_next_step(root, slow):
    state = make_state()
    with ckpt.Saver(root) as saver:
        for step in saver.steps(state, 9, every=4, overlap=True):
            if step == 4:
                counted(state["model"][0].weight)
            state["model"](torch.randn(4, WIDTH)).sum().backward()
            state["optimizer"].step()
    assert stored_steps(root) == [5, 8, 9]


class ScheduleFree(torch.optim.SGD):
    def train(self): ...

    def eval(self): ...


class Average:
    def copy_to(self, parameters): ...

    def state_dict(self):
        return {}

    def load_state_dict(self, state): ...


def test_known_writers_are_copied_at_once(root, slow):
    train(root / "a", slow, make_state(ScheduleFree), total=3)
    train(root / "b", slow, make_state() | {"average": Average()}, total=3)
    assert slow.copies == 0
    state = make_state(first=torch.nn.Embedding(WIDTH, WIDTH, max_norm=1))
    train(root / "c", slow, state, inputs=torch.arange(4), total=3)
    assert slow.copies == 2 * 3


def test_a_rollback_waits_for_the_copy(root, slow):
    state, seen = make_state(), []
    with ckpt.Saver(root) as saver:
        for step in saver.steps(state, 5, every=1, overlap=True):
            seen.append(step)
            if seen == [0, 1, 2, 3]:
                wanted = tensors_of(state)
                saver.rollback(state, "step=2")
                continue
            state["model"](torch.randn(4, WIDTH)).sum().backward()
            state["optimizer"].step()
            slow.go.clear()
    assert seen == [0, 1, 2, 3, 2, 3, 4]
    assert torch.equal(ckpt.Reader(root).read("model.0.weight", 3), wanted["model.0.weight"])


TRAINER = """
    import torch
    from ckpt._arrays.memory import Memory
    weight = torch.zeros(1 << 16, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=1)
    with ckpt.Saver(ROOT) as saver:
        for step in saver.steps({"weight": weight, "optimizer": optimizer}, 9, every=1, overlap=True):
            BODY
            weight.grad = -torch.ones_like(weight)
            optimizer.step()
"""


def test_a_save_commits_while_the_step_goes_on_and_not_if_it_dies_in_the_copy(root, processes):
    body = """
            if step == 3:
                print("waiting", input())
                while not ckpt.Reader(ROOT).list()[-1].step == 3:
                    pass
                Memory.write = lambda *_: os.kill(os.getpid(), signal.SIGKILL)"""
    process = processes.start(TRAINER.replace("BODY", body))
    process.stdin.write("for the commit\n")
    process.stdin.flush()
    assert read_line(process) == "waiting for the commit"
    wait_until(lambda: process.poll() == -9)
    state = {"weight": torch.zeros(1 << 16)}
    with ckpt.Saver(root) as saver:
        assert saver.load(state).step == 3 and state["weight"].eq(3).all()


def test_overlap_needs_the_background(root):
    with ckpt.Saver(root) as saver, pytest.raises(ckpt.UsageError, match="background"):
        saver.steps({}, 1, overlap=True, background=False)


def test_overlap_needs_no_pytorch(root, processes):
    process = processes.start("""
import sys
import numpy as np
import ckpt

state = {"weights": np.zeros(1 << 16)}
with ckpt.Saver(ROOT) as saver:
    for _ in saver.steps(state, 3, every=1, overlap=True):
        state["weights"] += 1
print("torch" in sys.modules)
""")
    assert read_line(process) == "False"
    state = {"weights": torch.zeros(1 << 16, dtype=torch.float64)}
    assert ckpt.Reader(root).load(state).step == 3 and state["weights"].eq(3).all()
