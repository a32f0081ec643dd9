"""Makes vLLM believe in a GPU. Import it first, in a process that has the stub driver."""

import vllm.platforms
from vllm.platforms.interface import DeviceCapability

vllm.platforms.builtin_platform_plugins["cuda"] = lambda: "vllm.platforms.cuda.CudaPlatform"

from vllm.platforms import cuda  # noqa: E402

# vLLM's default limits and graph sizes differ between these. Each has its compute capability,
# and its GiB of memory.
GPUS = {"A100": (8, 80), "H100": (9, 80), "B200": (10, 180)}


def become(gpu):
    capability, memory = GPUS[gpu]
    for name, answer in {
        "get_device_capability": DeviceCapability(capability, 0),
        "get_device_name": f"NVIDIA {gpu}",
        "get_device_total_memory": memory << 30,
        "device_count": 8,
        "num_compute_units": 132,
    }.items():
        setattr(cuda.CudaPlatform, name, classmethod(lambda *_, answer=answer, **__: answer))


def configure(target, usage=None, **arguments):
    from vllm import EngineArgs

    from tests.models import inspect_models_in_this_process

    inspect_models_in_this_process()  # Another would not believe in the GPU.
    return EngineArgs(target, skip_tokenizer_init=True, **arguments).create_engine_config(usage)


become("H100")
