"""The vendor's worker and runner, with Volley's kernels, plans and acceptance rules."""

from vllm_ascend.worker.v2.model_runner import NPUModelRunner
from vllm_ascend.worker.worker import NPUWorker

from ...ops import ascend
from ...runtime import start_worker
from ...spec_decode.worker.runner import ModelRunner
from ...spec_decode.worker.startup import announce


class VendorRunner(ModelRunner, NPUModelRunner):
    pass


class VendorWorker(NPUWorker):
    def _make_model_runner(self) -> VendorRunner:
        start_worker()
        problems = ascend.install(self.device)
        announce(
            self.vllm_config, "vllm-ascend", "Triton kernels" if problems else "Ascend C kernels"
        )
        # The vendor's method does more than build its runner, and `ModelRunner` has no state.
        runner = super()._make_model_runner()
        runner.__class__ = VendorRunner
        return runner
