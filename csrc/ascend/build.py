"""Compiles the Ascend C kernels and their torch binding into one library."""

import os
import shutil
import site
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent


def find_compiler() -> str | None:
    """CANN's set_env.sh puts it on the PATH."""
    home = os.environ.get("ASCEND_HOME_PATH")
    return shutil.which("bisheng") or (home and shutil.which("bisheng", path=f"{home}/bin")) or None


def installed(package: str) -> Path:
    """pip hides the user's packages from a build, but the binding must be built against those."""
    for folder in (*sys.path, *site.getsitepackages([sys.prefix, sys.base_prefix])):
        if Path(folder, package, "include").is_dir():
            return Path(folder, package)
    raise FileNotFoundError(f"{package} is not installed yet")


def build(bisheng: str, library: Path) -> None:
    torch, npu = installed("torch"), installed("torch_npu")
    headers = [torch / "include", npu / "include", npu / "include/third_party/acl/inc"]
    library.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(suffix=".o") as binding:
        command = [os.environ.get("CXX", "c++"), "-std=c++20", "-fPIC", "-c", "-o", binding.name]
        command += [f"-isystem{folder}" for folder in headers]
        subprocess.run([*command, HERE / "binding.cpp"], check=True)
        # dav-2201 is the architecture of both Atlas A2 and A3.
        command = [bisheng, "-shared", "-fPIC", "-O2", "--npu-arch=dav-2201", "-o", str(library)]
        links = f"-L{torch}/lib", f"-L{npu}/lib", "-lc10", "-ltorch_cpu", "-ltorch_npu"
        subprocess.run([*command, HERE / "kernels.asc", binding.name, *links], check=True)
