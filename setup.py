"""Builds the native kernels and maps the `vllm_volley` package onto `plugin/`.

The CPU and CUDA kernels have a C interface and link neither torch nor Python. Building them needs
only a compiler, and a wheel works with whichever torch the user's vLLM brought.
"""

import copy
import hashlib
import os
import platform
import runpy
import shutil
import subprocess
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError, CompileError, ExecError

# -ffp-contract=off: see `fma` in csrc/cpu/simd.h.
FLAGS = ["-std=c++17", "-O3", "-g0", "-fopenmp", "-ffp-contract=off", "-fvisibility=hidden"]
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
VNNI = [*AVX512, "-mavx512vnni"]
AMD = [*VNNI, "-mavx512bf16"]
BUILDERS = {name: runpy.run_path(f"csrc/{name}/build.py") for name in ("cuda", "ascend")}


def cpu_libraries() -> list[Extension]:
    """The same sources once for each instruction set; one of them is chosen at run time."""
    builds: dict[str, list[str]] = {"portable": []}
    if platform.machine() == "x86_64":
        builds |= {"avx2": AVX2, "avx512": AVX512, "avx512_vnni": VNNI, "avx512_amd": AMD}
        builds["amx"] = [*AMD, "-DVOLLEY_AMX"]
    return [
        Extension(
            f"vllm_volley.ops.cpu._{name}",
            sources=sorted(map(str, Path("csrc/cpu").glob("*.cpp"))),
            depends=sorted(map(str, Path("csrc").glob("*/*.h"))),
            extra_compile_args=FLAGS + flags,
            extra_link_args=["-fopenmp"],
            py_limited_api=True,
        )
        for name, flags in builds.items()
    ]


def accelerator_libraries() -> list[Extension]:
    """They are optional: without one the Triton kernels run, and start-up says so."""
    return [
        Extension(f"vllm_volley.ops.{name}._kernels", [], optional=True, py_limited_api=True)
        for name, builder in BUILDERS.items()
        if builder["find_compiler"]()
    ]


class BuildKernels(build_ext):
    def run(self) -> None:
        super().run()
        if self.editable_mode:  # setuptools leaves `data_files` out of an editable install.
            self.run_command("install_data")

    def build_extension(self, extension: Extension) -> None:
        """Where VOLLEY_BUILD_CACHE names a folder, the same sources are compiled only once."""
        if not (cache := os.environ.get("VOLLEY_BUILD_CACHE")):
            return self.compile(extension)
        library = Path(self.get_ext_fullpath(extension.name))
        cached = Path(cache, f"{extension.name}-{self.fingerprint(extension)}.so")
        if not cached.exists():
            library.unlink(missing_ok=True)
            self.compile(extension)
            cached.parent.mkdir(parents=True, exist_ok=True)
            os.replace(shutil.copy(library, f"{cached}.{os.getpid()}"), cached)
        library.parent.mkdir(parents=True, exist_ok=True)
        library.unlink(missing_ok=True)  # A running engine may have it mapped.
        shutil.copy(cached, library)

    def fingerprint(self, extension: Extension) -> str:
        device = extension.name.split(".")[-2]
        builder = BUILDERS.get(device)
        compiler = builder["find_compiler"]() if builder else os.environ.get("CXX", "c++")
        program = shutil.which(compiler.split()[0])
        flags = extension.extra_compile_args, os.environ.get("CXXFLAGS"), os.environ.get("CFLAGS")
        digest = hashlib.sha256(
            repr((compiler, program and os.stat(program).st_mtime, flags)).encode()
        )
        for file in sorted(
            it for name in (device, "shared") for it in Path("csrc", name).glob("*.*")
        ):
            digest.update(file.name.encode() + file.read_bytes())
        return digest.hexdigest()[:16]

    def compile(self, extension: Extension) -> None:
        if not (builder := BUILDERS.get(extension.name.split(".")[-2])):
            own = copy.copy(self)  # The builds share the names of their object files.
            own.build_temp = str(Path(self.build_temp, extension.name))
            return build_ext.build_extension(own, extension)
        try:
            library = Path(self.get_ext_fullpath(extension.name))
            builder["build"](builder["find_compiler"](), library)
        except (OSError, subprocess.CalledProcessError) as error:
            raise CompileError(error) from None

    def build_extensions(self) -> None:
        self.parallel = True
        try:
            super().build_extensions()
        except (CCompilerError, ExecError) as error:
            raise SystemExit(
                f"{error}\nVolley could not compile its CPU kernels. They need a C++17 compiler "
                "with OpenMP, such as GCC 10 or later: install g++ (Debian, Ubuntu) or gcc-c++ "
                "(Fedora), or set CXX to one."
            ) from None


setup(
    package_dir={"vllm_volley": "plugin"},
    packages=["vllm_volley", *(f"vllm_volley.{name}" for name in find_packages("plugin"))],
    # In a wheel, "../purelib" is site-packages.
    data_files=[("../purelib", ["plugin/backends/ascend/vllm_volley-ascend.pth"])],
    ext_modules=cpu_libraries() + accelerator_libraries(),
    cmdclass={"build_ext": BuildKernels},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
