"""The doctor's checks of an NPU. Imports are late, since any of them may be what fails."""

import functools
import os
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import torch

from .. import envs
from ..ops.self_tests import SELF_TESTS
from . import child
from .doctor import Finding, Started
from .op_checks import of_ops, self_test

FIRST = "npu:0"


def on_vllm_ascend() -> Iterator[Finding]:
    """The vendor's operators and sampler have run on hardware, so only Volley's ops are tried."""
    yield from _open_device()
    yield from _own_ops()


def of_own_backend(args: Namespace) -> Iterator[Finding]:
    from vllm.platforms import current_platform

    from ..backends.ascend import environment
    from ..backends.ascend.limits import limits

    environment.set_defaults()
    yield Finding("backend", "environment", environment.describe())
    for in_use, what, fix in environment.conflicts(with_graphs=True):
        if in_use:
            yield Finding("backend", "environment", f"torch_npu refuses {what}", False, fix)

    yield from _open_device()
    try:
        limits.enforce(limits.of_chip(current_platform.get_device_name(0)))
    except ValueError as error:
        yield Finding("backend", "chip", str(error), ok=False)
        return
    yield from _own_ops()
    yield from _sampler()
    yield Started("models", "layers", "listing the operators that they call")
    source, variants = variants_of(args)
    yield Finding("ops", "torch_npu", f"{len(variants)} variants, {source}")
    for variant in variants:
        passes = functools.partial(variant.run, torch.device(FIRST))
        yield from self_test(variant.check.__name__, variant.describe(), passes)
    yield from _collectives(args.tensor_parallel_size * args.data_parallel_size)


def _open_device() -> Iterator[Finding]:
    from vllm.platforms import current_platform

    yield Started("backend", "device", "opening the first NPU")
    current_platform.set_device(torch.device(FIRST))
    chip, visible = current_platform.get_device_name(0), current_platform.device_count()
    free, total = (size / 2**30 for size in current_platform.mem_get_info())
    memory = f"{free:.1f} of {total:.1f} GiB free on the first"
    yield Finding("backend", "device", f"{chip}, {visible} visible, {memory}")


def _own_ops() -> Iterator[Finding]:
    from ..ops import ascend

    device = torch.device(FIRST)

    def launch_triton() -> bool:
        from ..ops.ascend import triton_memcpy  # Its failure belongs to this check.

        return SELF_TESTS["batch_memcpy"](triton_memcpy.batch_memcpy, device)

    yield from self_test("triton", "the simplest kernel, built and launched", launch_triton)
    yield Started("ops", "Ascend C", "loading the kernels, and trying each")
    problems = ascend.install(device)

    def implementation(name: str) -> str:
        if name in problems:
            return f"Triton, as {problems[name]}"
        return "Ascend C" if name in ascend.IN_ASCEND_C else "Triton"

    yield from of_ops(device, implementation)


def _sampler() -> Iterator[Finding]:
    from ..backends.ascend.self_tests import sampler

    yield Started("ops", "sampler", "running its kernels on the CPU, for their references")
    on_cpu = os.environ | {envs.VOLLEY_BACKEND.name: "cpu"}
    with child.running(f"{sampler.__name__}:references", env=on_cpu) as results:
        references = next(results)
    for name, expected in references.items():
        passes = functools.partial(sampler.check, name, expected, torch.device(FIRST))
        yield from self_test("sampler", name.replace("_", " "), passes)


def _collectives(count: int) -> Iterator[Finding]:
    from vllm.platforms import current_platform

    from ..backends.ascend.self_tests import collectives

    if count > (visible := current_platform.device_count()):
        detail = f"not run: they need {count} devices, and {visible} are visible"
        yield Finding("ops", "collectives", detail, False, "Lower the parallel sizes")
    elif count > 1:
        what = f"HCCL on {count} devices, eagerly and in a graph"
        yield from self_test("collectives", what, functools.partial(collectives.run_on, count))


def variants_of(args: Namespace) -> tuple[str, list[Any]]:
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
