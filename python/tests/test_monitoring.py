"""Events and metrics."""

import http.client
import queue
import socket
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from rig import Processes, flip_last_byte, outage, stored_steps, succeed

import ckpt


def test_every_event_has_come_when_the_saver_is_closed(root: Path) -> None:
    events: list[ckpt.Event] = []
    state = {"w": np.zeros(1000)}
    with ckpt.Saver(root, keep=ckpt.Keep(last=2), events=events.append) as saver:
        saved = [saver.save(state, step=step) for step in (10, 20, 30)]
        flip_last_byte(root, 3)
        saver.load(state)
        saver.rollback(state, 2)
        with outage(root), pytest.raises(ckpt.Error):
            saver.save(state, step=40)

    *saves, failed = [event for event in events if event.kind == "save"]
    assert [(e.number, e.step, e.bytes, e.error) for e in saves] == [
        (c.number, c.step, c.bytes, None) for c in saved
    ]
    assert all(event.seconds > 0 for event in saves)
    assert isinstance(failed.error, ckpt.Error)
    assert [event.deleted for event in events if event.deleted] == [(1,)]
    others = [(e.kind, e.number, type(e.error)) for e in events if e.kind not in ("save", "prune")]
    no_error = type(None)
    assert others == [("fallback", 3, ckpt.CorruptError), ("load", 2, no_error), ("rollback", 2, no_error)]


def test_the_stall_counts_from_the_start_of_the_call(root: Path) -> None:
    class Slow:
        def state_dict(self) -> dict[str, int]:
            time.sleep(0.2)
            return {}

        def load_state_dict(self, _: object) -> None: ...

    events: list[ckpt.Event] = []
    with ckpt.Saver(root, events=events.append) as saver:
        saver.save({"slow": Slow()}, step=1, background=True)
        saved = saver.wait()
    assert min(saved.stall_seconds, events[0].stall_seconds) >= 0.2


def test_events_come_between_calls(root: Path, tmp_path: Path) -> None:
    events: queue.Queue[ckpt.Event] = queue.Queue()
    with ckpt.Saver(root, cache_dir=tmp_path / "cache", events=events.put) as saver:
        saver.save({}, step=1, background=True)
        assert {events.get(timeout=300).kind for _ in range(2)} == {"save", "upload"}


def test_a_callback_that_blocks_or_fails_costs_no_save(root: Path, caplog: pytest.LogCaptureFixture) -> None:
    go_on = threading.Event()

    def callback(event: ckpt.Event) -> None:
        go_on.wait()
        raise RuntimeError(f"at step {event.step}")

    with ckpt.Saver(root, events=callback) as saver:
        for step in (1, 2):
            saver.save({}, step=step)
        go_on.set()
    assert stored_steps(root) == [1, 2]
    assert "at step 1" in caplog.text and "at step 2" in caplog.text


def test_metrics_are_served_on_loopback_until_the_saver_is_closed(root: Path) -> None:
    with ckpt.Saver(root, metrics_listen=0) as saver:
        saver.save({}, step=7)
        assert saver.metrics_address.startswith("127.0.0.1:")
        connection = http.client.HTTPConnection(saver.metrics_address)
        connection.request("GET", "/metrics")
        assert 'ckpt_last_step{event="save"} 7' in connection.getresponse().read().decode()
        connection.close()
    with ckpt.Saver(root, metrics_listen=saver.metrics_address) as again:
        assert again.metrics_address == saver.metrics_address


def test_a_taken_port_or_a_bad_callback_fences_nobody(root: Path) -> None:
    with ckpt.Saver(root) as saver, socket.create_server(("127.0.0.1", 0)) as taken:
        assert saver.metrics_address is None
        with pytest.raises(ckpt.Error, match="serve metrics"):
            ckpt.Saver(root, metrics_listen=taken.getsockname()[1], events=print)
        with pytest.raises(ckpt.UsageError, match="events must be a function"):
            ckpt.Saver(root, events=[])
        saver.save({}, step=1)


def test_every_rank_has_events_and_only_the_first_serves_metrics(processes: Processes) -> None:
    script = """
        events = []
        with ckpt.Saver(ROOT, events=events.append, metrics_listen=0) as saver:
            assert (saver.metrics_address is not None) == (RANK == 0)
            saver.save({}, step=1)
        assert [(event.kind, event.step) for event in events] == [("save", 1)]
    """
    succeed(*processes.start_ranks(2, script))
