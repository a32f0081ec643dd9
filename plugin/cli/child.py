"""Runs a generator in a process of its own, and leaves no process behind.

Engines and the doctor's checks run in one: its memory is free again afterwards, a crash in torch or
a driver can be reported, and vLLM's workers do not import the `volley` script again. This module
needs only the standard library.
"""

import os
import pkgutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any

# How long processes may take to exit before they are killed. Workers use it to free shared memory.
GRACE_SECONDS = 10


class Crashed(ChildProcessError):
    def __init__(self, status: int) -> None:
        hint = " It may have run out of memory." if status == -signal.SIGKILL else ""
        super().__init__(f"The process that ran vLLM stopped with status {status}.{hint}")
        self.status = status


@contextmanager
def running(generator: str, *arguments: Any, **popen: Any) -> Iterator[Iterator[Any]]:
    """Gives what `generator`, named as "module:function", yields. Leaving the block stops it.

    A ValueError or an OSError in the child is raised here as a ValueError with its message. Any
    other end but a return raises `Crashed`.
    """
    ours, theirs = Pipe()
    with ours:
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                # The terminal's Ctrl-C then reaches this process alone, which stops the others.
                start_new_session=True,
                **popen,
            )
        on_suspend = signal.signal(signal.SIGTSTP, lambda *_: _suspend_with(process))
        try:
            yield _results(process, ours, (generator, arguments))
        finally:
            signal.signal(signal.SIGTSTP, on_suspend)
            _stop(process)


def _results(process: subprocess.Popen, connection: Connection, call: Any) -> Iterator[Any]:
    try:
        connection.send(call)
        while (message := connection.recv())[0] == "yield":
            yield message[1]
    except (EOFError, ConnectionError):
        raise Crashed(process.wait()) from None
    with suppress(subprocess.TimeoutExpired):
        process.wait(GRACE_SECONDS)
    if message[0] == "raise":
        raise ValueError(message[1])


def _stop(process: subprocess.Popen) -> None:
    """Ends the child's whole process group, which holds vLLM's workers too."""
    deadline = time.monotonic() + GRACE_SECONDS
    with suppress(ProcessLookupError):  # The group is empty.
        os.killpg(process.pid, signal.SIGTERM)
        try:
            while time.monotonic() < deadline:
                process.poll()  # An exited child stays in the group until it is reaped.
                os.killpg(process.pid, 0)
                time.sleep(0.02)
        finally:
            os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _suspend_with(process: subprocess.Popen) -> None:
    """Ctrl-Z pauses the child too, until the shell resumes this process."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGSTOP)
        os.kill(os.getpid(), signal.SIGSTOP)
        os.killpg(process.pid, signal.SIGCONT)


def _serve(connection: Connection) -> None:
    def stop_with_parent() -> None:
        connection.poll(None)  # The parent sends nothing more, so this returns when it is gone.
        os.killpg(0, signal.SIGTERM)

    # If a worker held the connection open, the parent would not notice this process crash.
    os.set_inheritable(connection.fileno(), False)
    os.register_at_fork(after_in_child=connection.close)
    with suppress(EOFError, ConnectionError):
        generator, arguments = connection.recv()
        threading.Thread(target=stop_with_parent, daemon=True).start()
        try:
            for result in pkgutil.resolve_name(generator)(*arguments):
                connection.send(("yield", result))
        except (ValueError, OSError) as error:
            connection.send(("raise", str(error)))
        else:
            connection.send(("return", None))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
