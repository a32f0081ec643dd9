"""Runs a program in a fork of this process, which has paid the ten seconds of vLLM's imports.

Tests of what happens while those imports run start a real process instead.
"""

import gc
import multiprocessing
import os
import runpy
import sys
import tempfile
from pathlib import Path


class Forked:
    """Like Popen, for `main` in a session of its own. output: a file for all that it prints."""

    def __init__(self, main, arguments, variables=(), output=None):
        def run():
            os.setsid()
            os.environ.update(variables, VLLM_WORKER_MULTIPROC_METHOD="fork")
            if output:
                for number, name in ((1, "stdout"), (2, "stderr")):
                    os.dup2(os.open(output, os.O_WRONLY | os.O_CREAT | os.O_APPEND), number)
                    setattr(sys, name, open(number, "w", buffering=1, closefd=False))  # noqa: SIM115
            sys.argv = list(map(str, arguments))
            main()

        gc.freeze()
        self.process = multiprocessing.get_context("fork").Process(target=run)
        self.process.start()
        self.pid, self.terminate = self.process.pid, self.process.terminate

    def poll(self):
        return self.process.exitcode

    def wait(self, seconds=None):
        self.process.join(seconds)
        return self.poll()


def run_script(script, *arguments, **variables):
    """Returns its exit status, and all that it printed."""

    def main():
        sys.path.insert(0, str(Path(script).parent))
        runpy.run_path(str(script), run_name="__main__")

    with tempfile.NamedTemporaryFile("r") as output:
        return Forked(main, [script, *arguments], variables, output.name).wait(), output.read()
