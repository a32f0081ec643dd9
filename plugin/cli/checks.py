"""The doctor's checks of the backend, its ops and its patches, run as a process of their own."""

import functools
import json
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator

import torch

from .. import envs, ops, runtime
from ..backends import selection
from ..ops.self_tests import SELF_TESTS
from .doctor import REPORT_IT, Finding


def check(args: Namespace) -> Iterator[Finding]:
    from vllm.platforms import current_platform
    from vllm.plugins import load_general_plugins

    try:
        load_general_plugins()
        backend = selection.backend()
        current_platform.register_triton_kernel_overrides()
    except (ValueError, RuntimeError) as error:
        yield Finding("backend", "choice", str(error), ok=False)
        return
    wanted = envs.VOLLEY_BACKEND.read()
    if wanted != "auto":
        why = f"VOLLEY_BACKEND is {wanted}"
    else:
        reasons = {"cpu": "no accelerator is visible", None: "the device is not Volley's to serve"}
        why = reasons.get(backend, "its device is visible")
    yield Finding("backend", "choice", f"{backend or 'none'}, because {why}")
    if wanted == "off":
        return
    yield from _patches()
    if backend:
        yield from {"cpu": _cpu, "cuda": _cuda, "ascend": _ascend}[backend]()
    if args.target:
        from . import fit

        yield from fit.check(args)


def _patches() -> Iterator[Finding]:
    from ..patch import ledger

    try:
        runtime.start_worker()  # As the proposer does.
    except RuntimeError as error:
        yield Finding("patches", "ledger", str(error), ok=False)
    for patch in ledger.PATCHES:
        yield Finding(
            "patches", patch.name, "applied" if ledger.is_applied(patch) else "not in use"
        )


def _self_test(name: str, implementation: str, passes: Callable[[], bool]) -> Finding:
    try:
        problem = None if passes() else "differs from its reference"
    except Exception as error:  # Whatever the device raises belongs in the report.
        problem = f"raised {error!r}"
    if problem:
        return Finding("ops", name, f"{implementation}; {problem}", False, REPORT_IT)
    return Finding("ops", name, f"{implementation}; matches its reference")


def _ops(device: torch.device, implementation: Callable[[str], str]) -> Iterator[Finding]:
    for name, passes in SELF_TESTS.items():
        if (op := getattr(ops, name)).has_twin:
            yield _self_test(name, implementation(name), functools.partial(passes, op, device))
        elif device.type == "cpu":
            yield Finding("ops", name, "the torch reference itself")


def _cpu() -> Iterator[Finding]:
    from ..ops import cpu

    cpu.install()
    yield from _ops(torch.device("cpu"), lambda _: f"C++ for {cpu.library.chosen()}")


def _cuda() -> Iterator[Finding]:
    from ..ops import cuda

    yield Finding("versions", "CUDA", f"{torch.version.cuda} (supported: the one in torch)")
    yield Finding("backend", "device", torch.cuda.get_device_name())
    problem = cuda.install()
    yield from _ops(torch.device("cuda"), lambda _: f"Triton, as {problem}" if problem else "CUDA")


def _ascend() -> Iterator[Finding]:
    from ..backends.ascend import self_tests
    from ..backends.ascend.limits import limits
    from ..ops import ascend

    device, chip = self_tests.open_device()
    try:
        limits.enforce(limits.of_chip(chip))
    except ValueError as error:
        yield Finding("backend", "device", str(error), ok=False)
        return
    yield Finding("backend", "device", chip)
    problems = ascend.install(device)

    def implementation(name: str) -> str:
        if name in problems:
            return f"Triton, as {problems[name]}"
        return "Ascend C" if name in ascend.IN_ASCEND_C else "Triton"

    yield from _ops(device, implementation)
    for name, passes in self_tests.SELF_TESTS.items():
        yield _self_test(name, "torch_npu", functools.partial(passes, device))


if __name__ == "__main__":
    with open(sys.argv[1], "w") as found:
        for finding in check(Namespace(**json.loads(sys.argv[2]))):
            print(json.dumps(finding), file=found, flush=True)
