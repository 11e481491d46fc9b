"""Kills a job on three hosts again and again, and checks every restart.

Usage, as root: host_kills.py FOLDER KILLS [SEED]

Each host has network, mount and PID namespaces, its own /dev/shm, and a torchrun with one rank. It has two
networks, so that ckpt's links can be cut while the trainer's hold. PyTorch is imported once, and then forked.
"""

import collections
import contextlib
import hashlib
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch
import torch._dynamo
import torch.distributed as dist
import torch.distributed.run
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import ckpt
from ckpt._engine import memory_saves

HOSTS = 3
STEP_SECONDS = 0.12  # stands for the device's work
FAULTS = ("trainer", "host's processes", "all processes", "early", "wiped host", "flipped bit", "cut link")


def digest(model, optimizer):
    sha = hashlib.sha256(torch.get_rng_state().numpy())
    for weight in model.parameters():
        for tensor in (weight, *(value for _, value in sorted(optimizer.state.get(weight, {}).items()))):
            sha.update((tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach().numpy())
    return sha.hexdigest()


def train(folder, life, overlap, total):
    """A rank. It logs its state at the start of each step. The life "unbroken" has no Saver."""
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(256, 384), nn.Tanh(), nn.Dropout(0.1), nn.Linear(384, 256))
    fully_shard(model, mesh=init_device_mesh("cpu", (HOSTS,)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    torch.manual_seed(1 + rank)
    log = os.open(folder / f"log-{life}-{rank}", os.O_WRONLY | os.O_CREAT | os.O_APPEND)

    def note(**facts):
        os.write(log, json.dumps(facts).encode() + b"\n")

    def make_step(step, seconds):
        note(step=step, digest=digest(model, optimizer))
        inputs = torch.randn(8, 256)
        loss = (model(inputs) - inputs).square().mean()
        time.sleep(seconds)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    if life == "unbroken":
        for step in range(total):
            make_step(step, 0)
        return

    def ask_and_note_skips(host, *, ask=memory_saves.ask, **options):
        if options.get("skip"):
            note(skipped=steps.step)
        return ask(host, **options)

    memory_saves.ask = ask_and_note_skips
    options = {"memory_dir": "/dev/shm/ckpt", "memory_copies": 1, "keep": ckpt.Keep(last=2)}
    with ckpt.Saver(folder / "root", **options) as saver:
        state = {"model": model, "optimizer": optimizer}
        steps = saver.steps(state, total, every=25, memory_every=1, overlap=overlap)
        note(source=steps.resumed and steps.resumed.source)
        for step in steps:
            make_step(step, STEP_SECONDS)


def run(*command):
    subprocess.run(" ".join(map(str, command)).split(), check=True)


class Cluster:
    """This process becomes the switch, in namespaces of its own."""

    def __init__(self, folder):
        self.folder, self.pods = folder, {}
        os.unshare(os.CLONE_NEWNET | os.CLONE_NEWNS)
        run("mount --make-rprivate /")
        self.memories = folder / "memories"
        self.memories.mkdir()
        run("mount -t tmpfs none", self.memories)
        switch = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
        for network in range(2):
            run(f"ip link add name net{network} up type bridge")
        self.networks = [self._add_host(host, switch) for host in range(HOSTS)]

    def _add_host(self, host, switch):
        (self.memories / str(host)).mkdir()
        switch_path = f"/proc/{os.getpid()}/fd/{switch}"
        os.unshare(os.CLONE_NEWNET)
        own = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
        run("ip link set lo up")
        for network in range(2):
            port = f"port{network}-{host}"
            run(f"ip link add name eth{network} type veth peer name {port} netns", switch_path)
            run(f"ip address add 10.0.{network}.{host + 1}/24 dev eth{network}")
            run(f"ip link set eth{network} up")
        os.setns(switch)
        for network in range(2):
            run(f"ip link set port{network}-{host} master net{network} up")
        return own

    def set_link(self, host, state):
        run(f"ip link set port1-{host}", state)

    def start(self, hosts, life, *args):
        """hosts are in the order of their ranks."""
        for rank, host in enumerate(hosts):
            reader, writer = os.pipe()
            keeper = os.fork()
            if keeper == 0:
                try:
                    self._keep_pod(host, rank, hosts[0], writer, [life, *args])
                finally:
                    os._exit(1)
            os.close(writer)
            with open(reader) as pipe:
                self.pods[host] = keeper, int(pipe.readline())

    def _keep_pod(self, host, rank, leader, pipe, args):
        os.setns(self.networks[host])
        os.unshare(os.CLONE_NEWNS | os.CLONE_NEWPID)
        if first := os.fork():
            os.write(pipe, b"%d\n" % first)
            os._exit(os.waitpid(first, 0)[1] != 0)
        output = os.open(self.folder / f"output-{args[0]}-{rank}", os.O_WRONLY | os.O_CREAT)
        os.dup2(output, 1)
        os.dup2(output, 2)
        run("mount -t proc none /proc")
        run("mount --bind", self.memories / str(host), "/dev/shm")
        writers = Path(f"/tmp/ckpt-writers-{os.getuid()}")  # they would show the hosts to each other
        writers.mkdir(0o700, exist_ok=True)
        run("mount -t tmpfs -o mode=700 none", writers)
        os.environ.update(
            GLOO_SOCKET_IFNAME="eth0", CKPT_MEMORY_ADDRESS=f"10.0.1.{host + 1}", TMPDIR=str(writers)
        )
        torchrun = os.fork()
        if torchrun == 0:
            place = [f"--nnodes={HOSTS}", f"--node-rank={rank}", f"--master-addr=10.0.0.{leader + 1}"]
            script = ["--start-method=fork", "--run-path", __file__, "--rank", self.folder, *args]
            torch.distributed.run.main([*place, f"--log-dir={writers}", *map(str, script)])
            os._exit(0)
        status = os.waitpid(torchrun, 0)[1]
        with contextlib.suppress(ChildProcessError):
            while True:  # as under `ckpt run`, the pod outlasts a save that is being finished
                os.wait()
        os._exit(status != 0)

    def kill_trainer(self, host):
        def children(pid):
            return Path(f"/proc/{pid}/task/{pid}/children").read_text().split()

        torchrun = children(self.pods[host][1])[0]
        for child in children(torchrun):
            os.kill(int(child), signal.SIGKILL)

    def kill(self, *hosts):
        for host in hosts:
            keeper, first = self.pods.pop(host)
            with contextlib.suppress(ProcessLookupError):
                os.kill(first, signal.SIGKILL)
            os.waitpid(keeper, 0)

    def end(self, patience):
        """Returns whether all pods have ended well by themselves."""
        deadline, statuses = time.monotonic() + patience, []
        while self.pods and time.monotonic() < deadline:
            time.sleep(0.02)
            for host, (keeper, _) in list(self.pods.items()):
                pid, status = os.waitpid(keeper, os.WNOHANG)
                if pid:
                    del self.pods[host]
                    statuses.append(status)
        self.kill(*self.pods)
        return statuses == [0] * HOSTS

    def slots(self, host):
        return sorted((self.memories / str(host)).glob("ckpt/*/*/*.slot.*"))


class Life:
    """What the ranks of one start have logged."""

    def __init__(self, folder, name):
        self.logs = []
        for rank in range(HOSTS):
            file = folder / f"log-{name}-{rank}"
            self.logs.append(
                [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []
            )
        self.digests = {
            (line["step"], rank): line["digest"]
            for rank, log in enumerate(self.logs)
            for line in log
            if "step" in line
        }
        begun = collections.Counter(step for step, _ in self.digests)
        # All ranks have begun the step after each of these.
        self.finished = sorted(step for step, count in begun.items() if count == HOSTS)
        skipped = {line["skipped"] for log in self.logs for line in log if "skipped" in line}
        self.saved = [step for step in self.finished if step not in skipped]
        self.sources = [log[0].get("source") for log in self.logs if log]


class Run:
    def __init__(self, folder, seed):
        self.folder, self.cluster, self.random = folder, Cluster(folder), random.Random(seed)
        self.hosts, self.digests = list(range(HOSTS)), {}
        self.floor = 0  # the least that the next restart must get
        self.last_fault, self.last_finished, self.kept_up = None, 0, False
        self.lost, self.sources = collections.defaultdict(collections.Counter), collections.Counter()

    def wait_for(self, name, is_enough):
        deadline = time.monotonic() + 300
        while not is_enough(Life(self.folder, name)):
            assert time.monotonic() < deadline, f"life {name} is stuck"
            assert all(Path(f"/proc/{first}").exists() for _, first in self.cluster.pods.values()), (
                f"life {name} has failed"
            )
            time.sleep(0.05)

    def live(self, name, fault):
        cluster, overlap, victim = self.cluster, self.random.random() < 0.3, self.random.randrange(HOSTS)
        if self.random.random() < 0.4:
            self.random.shuffle(self.hosts)
        stored = max([0, *(c.step for c in ckpt.Reader(self.folder / "root").list())]) if name else 0
        cluster.start(self.hosts, name, overlap, 10**6)
        if fault == "early":
            self.wait_for(name, lambda life: any(life.logs))
        else:
            self.wait_for(name, lambda life: life.finished)
            for host in range(HOSTS):
                cluster.set_link(host, "up")  # the restart may have had to do without
            count = self.random.randint(4, 8)
            self.wait_for(name, lambda life: len(life.saved) >= count)
        if fault == "cut link":
            cluster.set_link(victim, "down")
        time.sleep(self.random.random() * STEP_SECONDS * (8 if fault == "cut link" else 2))
        if fault == "trainer":
            cluster.kill_trainer(victim)
        else:
            cluster.kill(*(self.hosts if fault in ("all processes", "early") else [victim]))
        cluster.end(patience=5 if fault == "trainer" else self.random.random())
        self.check(name, fault, overlap, stored)
        self.damage(fault, victim)

    def check(self, name, fault, overlap, stored):
        life = Life(self.folder, name)
        for key, value in life.digests.items():
            assert self.digests.setdefault(key, value) == value, f"life {name} has other bits at {key}"
        if life.digests:
            resumed = min(step for step, _ in life.digests)
            assert resumed >= max(self.floor, stored), (
                f"life {name} went back to {resumed} after: {self.last_fault}"
            )
            if self.last_fault:
                kind = self.last_fault if self.kept_up else f"{self.last_fault}, after a skip"
                self.lost[kind][max(0, self.last_finished - resumed)] += 1
            self.sources.update(life.sources)
            self.floor = min(self.floor, resumed)
        if len(life.saved) >= 2:
            # A trainer's host finishes the last save, unless the trainer was still copying.
            self.floor = life.saved[-1 if fault == "trainer" and not overlap else -2]
        self.last_fault, self.last_finished = fault, max([0, *life.finished]) or self.floor
        self.kept_up = life.saved[-2:] == life.finished[-2:]
        for host in range(HOSTS):
            shares = collections.Counter(slot.name.split(".")[2] for slot in self.cluster.slots(host))
            assert max(shares.values(), default=0) <= 2 or fault == "early", f"host {host} holds {shares}"

    def damage(self, fault, victim):
        if fault == "wiped host":
            shutil.rmtree(self.cluster.memories / str(victim) / "ckpt")
        elif fault == "flipped bit":
            for slot in self.cluster.slots(victim):
                file = max(
                    slot.iterdir(), key=lambda file: file.stat().st_size * self.random.random(), default=None
                )
                if file and (data := bytearray(file.read_bytes())):
                    data[self.random.randrange(len(data))] ^= 1 << self.random.randrange(8)
                    file.write_bytes(data)
        elif fault == "cut link" and self.random.random() < 0.7:
            self.cluster.set_link(victim, "up")
        elif fault == "cut link":
            self.floor = 0  # the hosts cannot fetch from each other, and may need the store

    def finish(self):
        """Ends the run cleanly, and compares every step with those of a run that has no ckpt."""
        total = max(step for step, _ in self.digests) + 3
        for host in range(HOSTS):
            self.cluster.set_link(host, "up")
        for name in ("last", "unbroken"):
            self.cluster.start(self.hosts, name, False, total)
            assert self.cluster.end(patience=120 + total), f"life {name} has failed"
        self.check("last", None, False, 0)
        assert self.digests == Life(self.folder, "unbroken").digests
        assert not [slot for host in range(HOSTS) for slot in self.cluster.slots(host)], "memory has leaked"


def main(folder, kills, seed):
    job = Run(folder, seed)
    try:
        faults = []
        for name in range(kills):
            faults = faults or job.random.sample(FAULTS, len(FAULTS))
            job.live(name, faults.pop())
            print(f"kill {name + 1}: {job.last_fault} at step {job.last_finished}", flush=True)
        job.finish()
    finally:
        job.cluster.kill(*job.cluster.pods)
    for fault, lost in sorted(job.lost.items()):
        print(f"{fault}: restarts by finished steps lost: {dict(sorted(lost.items()))}")
    print(f"loads by source: {dict(job.sources)}")
    print(f"{kills} kills left every bit exact")


if __name__ == "__main__":
    if sys.argv[1] == "--rank":
        train(Path(sys.argv[2]), sys.argv[3], sys.argv[4] == "True", int(sys.argv[5]))
    elif os.environ.get("KMP_INIT_AT_FORK") != "FALSE":  # OpenMP would fail in a new PID namespace
        settings = {"KMP_INIT_AT_FORK": "FALSE", "OMP_NUM_THREADS": "1"}
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | settings)
    else:
        main(Path(sys.argv[1]).absolute(), int(sys.argv[2]), int(sys.argv[3]) if sys.argv[3:] else 0)
