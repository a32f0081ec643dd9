"""The doctor's checks of the backend, its ops and its patches, run as a process of their own."""

import faulthandler
from argparse import Namespace
from collections.abc import Iterator

import torch

from .. import envs, runtime
from ..backends import selection
from . import ascend_checks
from .doctor import TIME_LIMIT, Finding, Started
from .op_checks import of_ops

STDERR = 2


def run(args: Namespace) -> Iterator[Finding]:
    """The findings of `check`. It ends this process if an announced check does not return."""
    for finding in check(args):
        faulthandler.cancel_dump_traceback_later()
        if isinstance(finding, Started):
            faulthandler.dump_traceback_later(TIME_LIMIT, exit=True, file=STDERR)
        yield finding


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
        reasons[selection.VLLM_ASCEND] = "it is installed"
        why = reasons.get(backend, "its device is visible")
    yield Finding("backend", "choice", f"{backend or 'none'}, because {why}")
    if wanted == "off":
        return
    yield from _patches()
    if backend == "ascend":
        yield from ascend_checks.of_own_backend(args)
    elif backend == selection.VLLM_ASCEND:
        yield from ascend_checks.on_vllm_ascend()
    elif backend:
        yield from {"cpu": _cpu, "cuda": _cuda}[backend]()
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


def _cpu() -> Iterator[Finding]:
    from ..ops import cpu

    cpu.install()
    yield from of_ops(torch.device("cpu"), lambda _: f"C++ for {cpu.library.chosen()}")


def _cuda() -> Iterator[Finding]:
    from ..ops import cuda

    yield Finding("versions", "CUDA", f"{torch.version.cuda} (supported: the one in torch)")
    yield Finding("backend", "device", torch.cuda.get_device_name())
    problem = cuda.install()
    yield from of_ops(
        torch.device("cuda"), lambda _: f"Triton, as {problem}" if problem else "CUDA"
    )
