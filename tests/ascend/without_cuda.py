"""The `sitecustomize` that goes with the CPU build of torch.

It hides what the environment has that was compiled against its own, CUDA build of torch. That
leaves vLLM as `VLLM_TARGET_DEVICE=empty` builds it.
"""

import sys
from importlib.machinery import ModuleSpec, PathFinder

PACKAGES = "torchaudio", "torchcodec", "torch_c_dlpack_ext", "flashinfer"


class WithoutCuda(PathFinder):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        if name == "torchvision._meta_registrations":  # Qwen3.5 imports the rest, which is Python.
            return ModuleSpec(name, None, is_package=True)
        spec = None if name in PACKAGES else super().find_spec(name, path, target)
        is_compiled = spec and name.startswith("vllm.") and str(spec.origin).endswith(".so")
        return None if is_compiled else spec


sys.meta_path[sys.meta_path.index(PathFinder)] = WithoutCuda
