"""Shields the workers of PyTorch's loaders from a stop signal that is meant for their trainer.

torchrun and Slurm signal every process. Workers that died of it would fail the step that is to
be saved. So they pass over those signals. But SIGTERM is also how the trainer ends them as it exits,
so its terminate() sends them another signal instead.
"""

import contextlib
import functools
import importlib
import multiprocessing
import multiprocessing.process
import os
import signal
import threading
from typing import Any

from .stop_signals import STOPS

Process = Any

_END = getattr(signal, "SIGRTMAX", signal.SIGUSR2)
_BLOCKED = (*STOPS, _END)


def shield() -> None:
    """Holds for the workers that start from now on."""
    base: Process = multiprocessing.process.BaseProcess
    start = base.start

    @functools.wraps(start)
    def shielding_start(process: Process) -> None:
        # private: a Process has no public way to its start method, its target or its handle
        method = getattr(process, "_start_method", None) or multiprocessing.get_start_method()
        is_worker = _is_workers_loop(getattr(process, "_target", None))
        if not is_worker and method != "forkserver":
            start(process)
            return
        # A child inherits the mask, and so is safe from its first instruction. The children of
        # a fork server inherit the server's, so those that are no workers must lift it.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, _BLOCKED)
        process.run = functools.partial(_run_worker if is_worker else _run_unshielded, process)
        try:
            if method != "fork":  # starting this helper unblocks SIGTERM
                importlib.import_module("multiprocessing.resource_tracker").ensure_running()
                signal.pthread_sigmask(signal.SIG_BLOCK, _BLOCKED)
            start(process)
            if is_worker:
                process._popen.terminate = functools.partial(_end, process.pid)
        finally:
            del process.run
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    base.start = shielding_start


def _is_workers_loop(target: object) -> bool:
    module = getattr(target, "__module__", None) or ""
    return getattr(target, "__name__", "") == "_worker_loop" and module.startswith(("torch.", "torchdata."))


def _end(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, _END)


def _run_worker(process: Process) -> None:
    def end_when_told() -> None:
        signal.sigwait([_END])
        os._exit(0)  # as PyTorch's own handler does

    signal.pthread_sigmask(signal.SIG_BLOCK, _BLOCKED)
    _pass_over_stops_once_started()
    threading.Thread(target=end_when_told, name="ckpt-end", daemon=True).start()
    type(process).run(process)


def _pass_over_stops_once_started() -> None:
    """A program that the dataset starts would inherit the mask. It does not inherit a handler."""
    # private: this is where a worker sets PyTorch's own handlers, which would replace ours
    handling: Any = importlib.import_module("torch.utils.data._utils.signal_handling")
    set_handlers = handling._set_worker_signal_handlers

    def set_handlers_and_ours() -> None:
        set_handlers()
        for number in STOPS:
            signal.signal(number, lambda *_: None)
            signal.siginterrupt(number, False)
        os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOPS)

    handling._set_worker_signal_handlers = set_handlers_and_ours


def _run_unshielded(process: Process) -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _BLOCKED)
    type(process).run(process)
