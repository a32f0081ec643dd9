"""The doctor's checks of the backend, its ops and its patches, run as a process of their own."""

import faulthandler
import functools
import traceback
from argparse import Namespace
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from .. import envs, ops, runtime
from ..backends import selection
from ..ops.self_tests import SELF_TESTS, Mismatch
from .doctor import REPORT_IT, TIME_LIMIT, Finding, Started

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
        why = reasons.get(backend, "its device is visible")
    yield Finding("backend", "choice", f"{backend or 'none'}, because {why}")
    if wanted == "off":
        return
    yield from _patches()
    if backend == "ascend":
        yield from _ascend(args)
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


def _self_test(name: str, what: str, passes: Callable[[], bool | None]) -> Iterator[Finding]:
    """`passes` fails by returning False, or by raising."""
    yield Started("ops", name, what)
    try:
        problem = "differs from its reference" if passes() is False else None
    except Mismatch as error:
        problem = f"differs from its reference: {error}"
    except Exception as error:  # Whatever the device raises belongs in the report.
        problem = f"raised {_describe(error)}"
    if problem:
        yield Finding("ops", name, " ".join(f"{what}; {problem}".split()), False, REPORT_IT)
    else:
        yield Finding("ops", name, f"{what}; matches its reference")


def _describe(error: BaseException) -> str:
    """The error, where it arose, what a failed compiler printed, and the same of its cause."""
    frames = traceback.extract_tb(error.__traceback__)[-3:]
    places = " < ".join(f"{Path(it.filename).name}:{it.lineno}" for it in reversed(frames))
    printed = getattr(error, "stderr", None) or ""
    if isinstance(printed, bytes):
        printed = printed.decode(errors="replace")
    cause = f" Its cause: {_describe(error.__cause__)}" if error.__cause__ else ""
    return f"{type(error).__name__} at {places}: {error} {printed}{cause}"


def _ops(device: torch.device, implementation: Callable[[str], str]) -> Iterator[Finding]:
    for name, passes in SELF_TESTS.items():
        if (op := getattr(ops, name)).has_implementation:
            yield from _self_test(name, implementation(name), functools.partial(passes, op, device))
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


def _ascend(args: Namespace) -> Iterator[Finding]:
    from vllm.platforms import current_platform

    from ..backends.ascend import environment
    from ..backends.ascend.limits import limits
    from ..backends.ascend.self_tests import collectives
    from ..ops import ascend

    environment.set_defaults()
    yield Finding("backend", "environment", environment.describe())
    for in_use, what, fix in environment.conflicts(with_graphs=True):
        if in_use:
            yield Finding("backend", "environment", f"torch_npu refuses {what}", False, fix)

    yield Started("backend", "device", "opening the first NPU")
    current_platform.set_device(device := torch.device("npu", 0))
    chip, visible = current_platform.get_device_name(0), current_platform.device_count()
    try:
        limits.enforce(limits.of_chip(chip))
    except ValueError as error:
        yield Finding("backend", "device", str(error), ok=False)
        return
    free, total = (size / 2**30 for size in torch.accelerator.get_memory_info())
    memory = f"{free:.1f} of {total:.1f} GiB free on the first"
    yield Finding("backend", "device", f"{chip}, {visible} visible, {memory}")

    def launch_triton() -> bool:
        from ..ops.ascend import triton_memcpy  # Its failure belongs to this check.

        return SELF_TESTS["batch_memcpy"](triton_memcpy.batch_memcpy, device)

    yield from _self_test("triton", "the simplest kernel, built and launched", launch_triton)
    yield Started("ops", "Ascend C", "loading the kernels, and trying each")
    problems = ascend.install(device)

    def implementation(name: str) -> str:
        if name in problems:
            return f"Triton, as {problems[name]}"
        return "Ascend C" if name in ascend.IN_ASCEND_C else "Triton"

    yield from _ops(device, implementation)
    yield Started("models", "layers", "listing the operators that they call")
    source, variants = _ascend_variants(args)
    yield Finding("ops", "torch_npu", f"{len(variants)} variants, {source}")
    for variant in variants:
        passes = functools.partial(variant.run, device)
        yield from _self_test(variant.check.__name__, variant.describe(), passes)

    count = args.tensor_parallel_size * args.data_parallel_size
    if count > visible:
        detail = f"not run: they need {count} devices, and {visible} are visible"
        yield Finding("ops", "collectives", detail, False, "Lower the parallel sizes")
    elif count > 1:
        what = f"HCCL on {count} devices, eagerly and in a graph"
        yield from _self_test("collectives", what, functools.partial(collectives.run_on, count))


def _ascend_variants(args: Namespace) -> tuple[str, list[Any]]:
    """Where the sizes come from, and each variant once."""
    from ..backends.ascend.self_tests import variants

    if not args.target:
        return "at common sizes, since no model was named", list(variants.typical())
    from . import dry_run, fit

    try:
        config = fit.configure(args)
        with dry_run.first_worker(config):
            models = [(dry_run.build_target(config), config.model_config)]
            if dry_run.has_drafter(config):
                draft = config.speculative_config.draft_model_config
                models.append((dry_run.build_drafter(config), draft))
    except Exception:  # `fit.check` takes the same steps, and reports the error.
        return "at common sizes, since the models could not be built", list(variants.typical())
    found = [variants.of_model(it, of.dtype, of.get_vocab_size()) for it, of in models]
    return "from the models' layers", list(dict.fromkeys(it for each in found for it in each))
