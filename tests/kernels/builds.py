"""Test builds of the kernels, and a Python to run them in."""

import os
import subprocess
import sys
from pathlib import Path

from tests.cache import cached, version_of

ROOT = Path(__file__).parents[2]
SANITIZERS = ["-O1", "-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]


def compiled(name, command, *inputs):
    """The output of a compiler's command, which may read `csrc/` and the emulations."""

    def fill(folder):
        subprocess.run([*command, "-o", folder / name], cwd=ROOT, check=True)

    inputs += ROOT / "csrc", ROOT / "tests/kernels/emulation", version_of(command[0])
    return cached(Path(name).stem, fill, list(map(str, command)), *inputs) / name


def emulated_cuda(*flags, sources=ROOT / "csrc/cuda"):
    command = ["g++", "-std=c++17", "-O2", "-shared", "-fPIC", "-fno-strict-aliasing", *flags]
    command += [f"-I{ROOT}/tests/kernels/emulation", "-x", "c++", *sorted(sources.glob("*.cu"))]
    return str(compiled("emulated.so", command, sources))


def sanitized():
    """The variables that a process needs to load a build with `SANITIZERS`."""
    runtimes = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    options = "detect_leaks=0:detect_stack_use_after_return=0"
    return {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": options}


def python(code, *arguments, **variables):
    return subprocess.run(
        [sys.executable, "-c", code, *arguments],
        cwd=ROOT,
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )
