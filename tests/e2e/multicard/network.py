"""Two machines, as network namespaces joined by a veth pair. They reach nothing else."""

import contextlib
import ctypes
import subprocess
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest

CLONE_NEWNET = 0x40000000


class Machine(NamedTuple):
    holder: int  # A process in its namespace.
    address: str
    interface: str

    @property
    def prefix(self):
        return "nsenter", f"--net=/proc/{self.holder}/ns/net"

    def ip(self, command):
        subprocess.run([*self.prefix, "ip", *command.split()], check=True)

    @contextlib.contextmanager
    def client(self):
        """An executor whose calls run inside it."""

        def enter():
            with open(f"/proc/{self.holder}/ns/net") as namespace:
                assert ctypes.CDLL(None).setns(namespace.fileno(), CLONE_NEWNET) == 0

        threads = ThreadPoolExecutor(initializer=enter)
        try:
            yield lambda function, *args: threads.submit(function, *args).result()
        finally:
            threads.shutdown(wait=False)


@contextlib.contextmanager
def two_machines():
    with contextlib.ExitStack() as stack:
        machines = []
        for number in (1, 2):
            command = ["unshare", "--net", "sh", "-c", "echo ready; exec cat"]
            holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            stack.enter_context(holder)
            stack.callback(holder.kill)
            if not holder.stdout.readline():
                pytest.skip("this user may not make network namespaces")
            machines.append(Machine(holder.pid, f"10.77.0.{number}", f"veth{number}"))
        machines[0].ip(f"link add veth1 type veth peer name veth2 netns {machines[1].holder}")
        for machine in machines:
            machine.ip(f"address add {machine.address}/24 dev {machine.interface}")
            machine.ip(f"link set {machine.interface} up")
            machine.ip("link set lo up")
        yield machines
