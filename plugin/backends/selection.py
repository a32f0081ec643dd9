"""Chooses the backend from VOLLEY_BACKEND and the devices present."""

import functools
import os
from dataclasses import dataclass
from glob import glob
from importlib.metadata import EntryPoint, entry_points

from .. import envs, releases

PLATFORMS = {
    "ascend": f"{__package__}.ascend.platform.AscendPlatform",
    "cuda": f"{__package__}.cuda.platform.CudaPlatform",
    "cpu": f"{__package__}.cpu.platform.CpuPlatform",
}
# The one rival whose platform Volley extends.
VLLM_ASCEND = "vllm-ascend"


@dataclass(frozen=True)
class Machine:
    ascend_visible: bool = False
    ascend_problem: str | None = "no Ascend NPU was found"
    cuda_visible: bool = False
    cuda_usable: bool = False
    # A device that Volley does not serve, such as "rocm".
    other_device: str | None = None
    # Something that will give vLLM its platform whatever Volley answers.
    rival: str | None = None


@functools.cache
def backend() -> str | None:
    """The one to register, if any."""
    wanted = envs.VOLLEY_BACKEND.read()
    if wanted == "off":
        return None
    releases.check()  # First, since inspecting the machine relies on vLLM's names.
    return choose(wanted, inspect_machine(wanted))


def choose(wanted: str, machine: Machine) -> str | None:
    """The backend to run, or None to leave the device to someone else."""
    backend = wanted
    if wanted == "auto" and machine.rival == VLLM_ASCEND:
        backend = VLLM_ASCEND
    elif wanted == "auto" and (machine.rival or machine.other_device):
        releases.check("other")
        return None
    elif wanted == "auto":
        has_gpu = machine.cuda_usable or machine.cuda_visible
        backend = "ascend" if machine.ascend_visible else "cuda" if has_gpu else "cpu"
    releases.check(backend)
    if problem := _problem(backend, machine):
        choices = [name for name in (VLLM_ASCEND, *PLATFORMS) if not _problem(name, machine)]
        if machine.rival:
            choices.append("auto")
        raise RuntimeError(
            f"VOLLEY_BACKEND={wanted} cannot start: {problem}. "
            f"On this machine, set VOLLEY_BACKEND to one of: {', '.join([*choices, 'off'])}."
        )
    return backend


def _problem(backend: str, machine: Machine) -> str | None:
    if backend == VLLM_ASCEND and machine.rival in (None, VLLM_ASCEND):
        return None if machine.rival else "it is not installed, or VLLM_PLUGINS leaves it out"
    if machine.rival:
        hint = " (to leave it out, set VLLM_PLUGINS=volley)" * (machine.rival == VLLM_ASCEND)
        return f"{machine.rival} has claimed vLLM's platform{hint}"
    if backend == "ascend":
        return machine.ascend_problem
    if backend == "cuda" and not machine.cuda_usable:
        if machine.cuda_visible:
            return "an NVIDIA GPU is present, but vLLM cannot use it (check nvidia-smi)"
        return "no NVIDIA GPU was found"
    return None


def inspect_machine(wanted: str = "auto") -> Machine:
    from vllm.platforms import builtin_platform_plugins

    def detected(name: str) -> bool:
        try:
            return builtin_platform_plugins[name]() is not None
        except Exception:  # vLLM too takes a failed probe to mean that the device is absent.
            return False

    ascend_visible = _visible("/dev/davinci[0-9]*", "ASCEND_RT_VISIBLE_DEVICES")
    ascend_problem = Machine.ascend_problem
    if wanted == "ascend" or (wanted == "auto" and ascend_visible):
        from .ascend import stack

        ascend_problem = stack.problem()
    return Machine(
        ascend_visible=ascend_visible,
        ascend_problem=ascend_problem,
        cuda_visible=_visible("/dev/nvidia[0-9]*", "CUDA_VISIBLE_DEVICES"),
        cuda_usable=detected("cuda"),
        other_device=next(filter(detected, ("rocm", "tpu", "xpu")), None),
        rival=_rival(),
    )


def _visible(device_files: str, variable: str) -> bool:
    return bool(glob(device_files)) and os.environ.get(variable) not in ("", "-1")


def _rival() -> str | None:
    import vllm.envs
    from vllm.plugins import PLATFORM_PLUGINS_GROUP

    if vllm.envs.VLLM_TARGET_DEVICE == "cpu":
        return "VLLM_TARGET_DEVICE=cpu"
    allowed = vllm.envs.VLLM_PLUGINS
    for plugin in entry_points(group=PLATFORM_PLUGINS_GROUP):
        if plugin.name == "volley" or (allowed is not None and plugin.name not in allowed):
            continue
        try:
            if plugin.load()() is not None:
                return VLLM_ASCEND if is_vendors(plugin) else f"the '{plugin.name}' plugin"
        except Exception:  # vLLM reports and skips a broken plugin.
            continue
    return None


def is_vendors(plugin: EntryPoint) -> bool:
    return plugin.module.partition(".")[0] == "vllm_ascend"


def leave_out_vllm_ascend() -> None:
    """If the user has named one of Volley's own platforms. vLLM must not have loaded its plugins.

    The vendor's would claim the platform, and patch vLLM for it.
    """
    is_named = os.environ.get(envs.VOLLEY_BACKEND.name, "").strip().lower() in PLATFORMS
    if is_named and "VLLM_PLUGINS" not in os.environ:
        # An endpoint plugin runs only if it is listed, so this must not list it.
        groups = (it for it in entry_points().groups if it.startswith("vllm."))
        plugins = [
            it for group in groups if "endpoint" not in group for it in entry_points(group=group)
        ]
        if any(map(is_vendors, plugins)):
            os.environ["VLLM_PLUGINS"] = ",".join({it.name for it in plugins if not is_vendors(it)})
