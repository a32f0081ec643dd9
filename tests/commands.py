"""What the tests of the `volley` command share."""

import resource
import signal
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

VOLLEY = Path(sys.executable).with_name("volley")
# Files that Volley 0.1.0 wrote.
STORED = Path(__file__).with_name("stored")


@contextmanager
def files_limited_to(size):
    """A write past this size fails, as it would on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def heeding_signals():
    """For `preexec_fn`. Tests may run in the background or under nohup, which ignore these."""
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False
