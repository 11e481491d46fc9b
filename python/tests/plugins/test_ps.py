"""ckpt.ps against a real server."""

import datetime
import json
import signal
import subprocess
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest
import torch
from rig import BINARY, Processes, command, read_line, wait_until
from torch.utils.checkpoint import checkpoint

import ckpt
import ckpt.ps


class Server:
    def __init__(self, folder: Path) -> None:
        self.root, self._config = folder / "root", folder / "serve.json"
        self.address = "127.0.0.1:0"
        self.process: subprocess.Popen[str] | None = None

    def start(self, mode: str = "sync", **settings: object) -> str:
        plain = {"kind": "naive", "learning_rate": 1, "initial_range": 0}
        table = {"dim": 2, "mode": mode, "weight": plain, "embedding": plain, "decay_rate": 0.5}
        config = {
            "root": str(self.root),
            "exports": str(self.root.parent / "exports"),
            "listen": self.address,
            "sparse": {"rows": table, "geo": {"mode": "geo"}},
            "dense": {"sum": {"size": 3, "optimizer": "sum", "mode": mode}},
        }
        self._config.write_text(json.dumps(config | settings))
        self.process = subprocess.Popen(
            [BINARY, "serve", "--config", self._config], stdout=subprocess.PIPE, text=True
        )
        self.address = read_line(self.process).split()[-1]
        return self.address

    def kill(self) -> None:
        if self.process:
            self.process.kill()
            self.process.communicate()
            self.process = None

    def status(self) -> dict[str, Any]:
        status: dict[str, Any] = json.loads(command("ps", "status", "--json", "--servers", self.address))
        return status


@pytest.fixture
def server(tmp_path: Path) -> Iterator[Server]:
    started = Server(tmp_path)
    yield started
    started.kill()


def new_state() -> dict[str, Any]:
    model = torch.nn.Linear(2, 1)
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters()), "steps": 0}


def train(client: ckpt.ps.Client, state: dict[str, Any]) -> None:
    state["model"](torch.rand(2)).backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()
    state["steps"] += 1
    client.dense("sum").push(torch.ones(3))


def test_forward_pulls_and_backward_pushes(server: Server) -> None:
    with ckpt.ps.Client(server.start("async")) as client:
        table = client.sparse("rows")
        embedding = ckpt.ps.Embedding(table, gradient_scale=2)
        keys = torch.tensor([[7, -1], [7, 8]]).T
        embedding(keys).sum().backward()  # creates the embeddings
        rows = embedding(keys, clicks=torch.tensor([1.0, 0.0]), slots=5)
        assert rows.shape == (2, 2, 2)
        (rows.mul_(1) * torch.tensor([1.0, -0.5])).sum().backward()
        assert table.pull(torch.tensor([7, 8, 9], dtype=torch.int32)).tolist() == [
            [4, 1, 0, -4, 2],
            [2, 0, 0, -2, 1],
            [0, 0, 0, 0, 0],
        ]

        with_weight = ckpt.ps.Embedding(table, with_weight=True)
        with_weight(torch.tensor(8)).sum().backward()
        with torch.no_grad():
            assert with_weight(torch.tensor(8)).tolist() == [-1, -3, 0]
        assert embedding(torch.empty(0, dtype=torch.int64)).shape == (0, 2)
        assert table.pull(torch.full((300_000,), 7))[-1].tolist() == [4, 1, 0, -4, 2]
        client.save(None, step=1)
    assert "\n18446744073709551615  5 " in command("lookup", server.root, "--part=rows", 2**64 - 1)


@pytest.mark.parametrize("style", ["plain", "clipped", "fused", "recomputed"])
def test_a_scaler_changes_nothing_but_the_steps_that_it_skips(server: Server, style: str) -> None:
    def run(client: ckpt.ps.Client, key: torch.Tensor, is_scaled: bool) -> list[torch.Tensor]:
        torch.manual_seed(0)
        table, head = client.sparse("rows"), torch.nn.Linear(2, 1)
        embedding = ckpt.ps.Embedding(table, gradient_scale=0.25)
        optimizer = torch.optim.Adam(head.parameters(), 0.1, fused=style == "fused")
        scaler = torch.amp.GradScaler("cpu", enabled=is_scaled, growth_interval=2)

        def forward(factor: torch.Tensor, overflow: str) -> torch.Tensor:
            rows = embedding(key)
            if overflow == "in the table" and rows.requires_grad:
                rows.register_hook(lambda gradient: gradient * torch.inf)
            loss = (head(rows) - factor).square().sum()
            return loss + head.bias.sum() * torch.inf if overflow == "in the head" else loss

        for overflow in ["", "", "in the head", "", "in the table", "", ""]:
            if overflow and not is_scaled:
                continue
            optimizer.zero_grad()
            scale, factor = scaler.get_scale(), torch.ones(1, requires_grad=True)
            if style == "recomputed":
                loss = checkpoint(forward, factor, overflow, use_reentrant=True)
            else:
                loss = forward(factor, overflow)
            scaler.scale([loss])[0].backward()
            if style == "clipped":
                scaler.unscale_(optimizer)
                torch.nn.utils.clip_grad_norm_(head.parameters(), 0.5)
            scaler.step(optimizer)
            scaler.update()
            assert (scaler.get_scale() < scale) == bool(overflow)
            client.end_step(None, step=1)
        return [table.pull(key), head.weight]

    with ckpt.ps.Client(server.start()) as client:
        client.load(None)
        plain, scaled = run(client, torch.tensor([1]), False), run(client, torch.tensor([2]), True)
    assert plain[0][0, 0] == 5 and plain[0][0, 3:].all()
    assert all(map(torch.equal, plain, scaled))


def test_gradients_that_wait_for_a_scaler(server: Server) -> None:
    with ckpt.ps.Client(server.start("async")) as client:
        client.load(None)
        table, key, head = client.sparse("rows"), torch.tensor([1]), torch.nn.Linear(2, 1)
        embedding, scaler = ckpt.ps.Embedding(table), torch.amp.GradScaler("cpu")
        optimizer = torch.optim.SGD(head.parameters(), 0.1)

        def step(factor: float = 1.0) -> list[float]:
            optimizer.zero_grad()
            rows = embedding(key)
            rows.register_hook(lambda gradient: gradient * factor)
            scaler.scale(head(rows).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
            return [float(table.pull(key)[0, 0]), scaler.get_scale()]

        scaler.scale(embedding(key).sum()).backward()
        with pytest.raises(ckpt.UsageError, match=r"call scaler.update\(\)"):
            client.save(None, step=1)
        client.load(None)
        assert step() == [1, 2**16], "a load drops them"

        # Among ranks, an overflow in the table reaches the next step's gradients, which all share.
        torch.distributed.init_process_group(
            "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
        )
        try:
            assert [step(torch.inf), step(), step()] == [[1, 2**16], [1, 2**15], [2, 2**15]]
        finally:
            torch.distributed.destroy_process_group()


def test_a_scaler_hides_no_wrong_push(server: Server) -> None:
    with ckpt.ps.Client(server.start("async")) as client:
        table, key, head = client.sparse("rows"), torch.tensor([1]), torch.nn.Linear(2, 1)
        embedding, scaler = ckpt.ps.Embedding(table, with_weight=True), torch.amp.GradScaler("cpu")
        optimizer = torch.optim.SGD(head.parameters(), 0.1)
        rows = embedding(key)
        cut = rows.detach().requires_grad_()
        scaler.scale(head(cut[:, 1:]).sum() + cut[0, 0]).backward()
        assert cut.grad is not None
        for looked_up in (rows, embedding(key)):  # GradCache looks the keys up again
            with pytest.raises(ckpt.UsageError, match="whether its gradients are scaled"):
                looked_up.backward(cut.grad, retain_graph=True)
        assert not table.pull(key).any()
        gradient = cut.grad / scaler.get_scale()
        scaler.step(optimizer)
        scaler.update()
        rows.backward(gradient)
        assert table.pull(key)[0, :3].tolist() == [1, 0, -1]

        with pytest.raises(ckpt.ps.RefusedError, match="NaN"):
            scaler.scale(embedding(key, clicks=torch.nan).sum()).backward()
        scaler.update(1.0)  # or its pass stays open for the next test


def test_bad_input_changes_nothing(server: Server) -> None:
    with ckpt.ps.Client(server.start("async")) as client:
        table, key = client.sparse("rows"), torch.tensor([1])
        with pytest.raises(ckpt.ps.RefusedError, match="NaN"):
            (ckpt.ps.Embedding(table)(key) * torch.nan).sum().backward()
        with pytest.raises(ckpt.ps.RefusedError, match="no sparse table"):
            client.sparse("sum")
        for call, message in [
            (lambda: table.pull(key.float()), "integers, not torch.float32"),
            (lambda: table.push(key, torch.ones(1, 5)), r"want \[1, 6\]"),
            (lambda: ckpt.ps.Embedding(table)(key, torch.ones(3)), "must fit keys"),
            (lambda: ckpt.ps.Embedding(client.sparse("geo")), "geo mode"),
            (lambda: table.end_day(20261231), "datetime.date"),
            (lambda: client.save({"lock": threading.Lock()}, step=1), "lock is"),
        ]:
            with pytest.raises(ckpt.UsageError, match=message):
                call()
        assert not table.pull(key).any()
    with pytest.raises(ckpt.UsageError, match="the client is closed"):
        table.pull(key)


def test_the_state_goes_back_with_the_tables(server: Server) -> None:
    with ckpt.ps.Client(server.start()) as client:
        state = new_state()
        assert client.load(state) == ckpt.ps.Resumed(0, 0, 0, {}, {})
        weights = []
        for saves in (False, True):  # the first server dies before any checkpoint
            train(client, state)
            weights.append(state["model"].weight.clone())
            if saves:
                client.save(state, step=1, metrics={"loss": 0.5}, background=True)
                client.wait()
            train(client, state)
            client.end_step(state, step=2)
            server.kill()
            server.start()
            with pytest.raises(ckpt.ps.InterruptedJobError):
                train(client, state)
            resumed = client.load(state)
            assert resumed.step == state["steps"] == client.dense("sum").pull()[0] == saves
        assert weights[0].equal(weights[1]) and weights[1].equal(state["model"].weight)
        assert resumed.metrics == {"loss": 0.5}

        with pytest.raises(ckpt.IncompatibleError, match="model.weight"):
            client.load({"model": torch.nn.Linear(3, 1)})
        with pytest.raises(ckpt.NoCheckpointError):
            client.load(state, number=99)


def test_sigterm_saves_the_state_of_its_step(server: Server) -> None:
    with ckpt.ps.Client(server.start(), timeout=1) as client:
        state = new_state()
        client.load(state)
        assert server.process
        with pytest.raises(ckpt.Error, match="interrupted|unreachable"):
            while True:
                train(client, state)
                client.end_step(state, step=state["steps"])
                if state["steps"] == 3:
                    server.process.terminate()
    assert server.process.wait() == 0
    server.kill()
    with ckpt.ps.Client(server.start()) as client:
        state = new_state()
        assert client.load(state).step == state["steps"] == client.dense("sum").pull()[0] > 3


def test_rejoin_end_day_and_export(server: Server, tmp_path: Path) -> None:
    token = tmp_path / "token"
    token.write_text("secret\n")
    address = server.start("async", trainers=2, token_file=str(token))
    with pytest.raises(ckpt.Error, match="token is missing"):
        ckpt.ps.Client(address)
    for start in range(2):
        with ckpt.ps.Client([address], trainer=1, token_file=token) as client:
            state, table = new_state(), client.sparse("rows")
            assert client.rejoin(state).step == state["steps"] == start
            train(client, state)
            client.report(state, step=start + 1)
            assert table.end_day(datetime.date(2026, 12, 31)) == (None if start else 0)
            assert client.export("rows") == start + 1
            if start:
                client.finish(state, step=2)
    assert len(ckpt.Reader(server.root).list()) == 1


def test_a_dead_trainers_load_ends_with_it(server: Server, processes: Processes) -> None:
    address = server.start(trainers=2)
    trainer = processes.start(f"import ckpt.ps; ckpt.ps.Client({address!r}).load(None)")
    wait_until(lambda: server.status()["waiting_for"] == [1])
    trainer.kill()
    wait_until(lambda: server.status()["state"] == "idle", seconds=50)


def test_no_call_follows_one_that_was_cut_short(server: Server) -> None:
    def give_up(*_: object) -> None:
        raise TimeoutError

    before = signal.signal(signal.SIGALRM, give_up)
    try:
        with ckpt.ps.Client(server.start(trainers=2)) as client:
            with pytest.raises(TimeoutError):
                signal.setitimer(signal.ITIMER_REAL, 0.3)
                client.barrier()
            with pytest.raises(ckpt.Error, match="cannot be used any more"):
                client.sparse("rows")
    finally:
        signal.signal(signal.SIGALRM, before)
