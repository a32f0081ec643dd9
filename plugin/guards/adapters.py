"""Has the workers try an adapter's files before a step could read them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from . import RequestRefused

CANNOT_SERVE = "cannot be served"


class Admission:
    """One engine's record of the adapters that have passed."""

    def __init__(self) -> None:
        # By name: the id, the path, and the size and time of each file.
        self.passed: dict[str, Any] = {}

    def is_due(self, request: Any) -> bool:
        return self.passed.get(request.lora_name) != _identity(request)

    def question(self, request: Any) -> dict[str, Any]:
        """The arguments of `collective_rpc`."""
        fields = request.lora_name, request.lora_int_id, request.lora_path
        return {"method": "examine_adapter", "args": fields}

    def judge(self, request: Any, findings: Sequence[Any], *, is_loading: bool) -> bool:
        """Returns whether the name has stood for other weights, whose blocks may be cached."""
        problems, counts, in_memory = zip(*findings, strict=True)
        problem = next(filter(None, problems), "")
        if not (problem or any(counts)):
            problem = "None of its tensors is for a layer that takes adapters"
        if not problem:
            was_known = request.lora_name in self.passed
            self.passed[request.lora_name] = _identity(request)
            return was_known
        if all(in_memory) and not (is_loading or request.load_inplace):
            return False
        raise RequestRefused(
            f"The LoRA adapter {request.lora_name} {CANNOT_SERVE}. {problem.rstrip('.')}. Check "
            "that its files are whole, and that it was made for this model."
        )


def _identity(request: Any) -> Any:
    files = sorted(Path(request.lora_path).expanduser().glob("adapter_*"))
    stats = [(it.st_size, it.st_mtime_ns) for it in map(Path.stat, filter(Path.exists, files))]
    return request.lora_int_id, request.lora_path, stats
