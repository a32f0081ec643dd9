"""Compiles the CUDA kernels into one library, which links neither torch nor Python."""

import os
import shutil
import subprocess
from pathlib import Path

# Code for 80 also runs on 86 to 89. Later GPUs compile the last one's PTX when they load it.
ARCHITECTURES = (80, 90, 100)


def find_compiler() -> str | None:
    """CUDACXX names the compiler, or rules one out if it is empty."""
    if "CUDACXX" in os.environ:
        return os.environ["CUDACXX"] or None
    home = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    return shutil.which("nvcc") or shutil.which("nvcc", path=f"{home}/bin")


def build(nvcc: str, library: Path) -> None:
    known = subprocess.check_output([nvcc, "--list-gpu-arch"], text=True).split()
    targets = [n for n in ARCHITECTURES if f"compute_{n}" in known] or ARCHITECTURES[:1]
    command = [nvcc, "-std=c++17", "-O3", "--shared", "--threads=0", "--cudart=static"]
    command += ["-Xcompiler=-fPIC,-fvisibility=hidden", f"-L{Path(nvcc).parent}/../lib"]
    command += [f"-gencode=arch=compute_{n},code=sm_{n}" for n in targets]
    command.append(f"-gencode=arch=compute_{targets[-1]},code=compute_{targets[-1]}")
    library.parent.mkdir(parents=True, exist_ok=True)
    sources = sorted(Path(__file__).parent.glob("*.cu"))
    subprocess.run([*command, "-o", library, *sources], check=True)
