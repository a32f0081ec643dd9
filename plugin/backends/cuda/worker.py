"""vLLM's worker, with Volley's kernels and acceptance rules."""

from vllm.v1.worker.gpu_worker import Worker

from ...ops import cuda
from ...runtime import logger, start_worker
from ...spec_decode.worker.runner import ModelRunner
from ...spec_decode.worker.startup import announce


class CudaWorker(Worker):
    def _make_model_runner(self) -> ModelRunner:
        start_worker()
        # The device has been chosen by now, so the kernels are tried on the right one.
        if problem := cuda.install():
            logger.warning(
                "Volley CUDA backend: Triton kernels, because %s. For the compiled ones, reinstall "
                "vllm-volley from source with an nvcc that suits the driver.",
                problem,
            )
        announce(self.vllm_config, "CUDA", "Triton kernels" if problem else "compiled kernels")
        return ModelRunner(self.vllm_config, self.device)
