"""What must happen on an Ascend machine before vLLM loads any plugin.

It stops with the fix where importing torch_npu, as `import torch` does, would abort the process.
And it keeps vllm-ascend out of a process that has chosen another backend. Where CANN's set_env.sh
has been sourced, `vllm_volley-ascend.pth` installs this as Python starts. It imports nothing slow.
"""

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any


class Guard:
    """An import finder and loader. Merely asking whether torch_npu exists does not set it off."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name == "vllm":
            from ..selection import leave_out_vllm_ascend

            leave_out_vllm_ascend()
        if name != "torch_npu" or os.environ.get("VOLLEY_BACKEND") == "off":
            return None
        from .stack import cuda_problem

        if not (problem := cuda_problem()) or not (spec := PathFinder.find_spec(name)):
            return None
        spec.loader, spec.loader_state = self, problem  # type: ignore[assignment]
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        # torch would bury an exception under one of its own.
        raise SystemExit(f"Volley: {spec.loader_state}.")

    def exec_module(self, module: Any) -> None:
        """Never reached, but a loader must have it."""


def install() -> None:
    sys.meta_path.insert(0, Guard())
