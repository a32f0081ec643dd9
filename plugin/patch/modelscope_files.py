"""Makes a file that a ModelScope repository lacks count as absent, as on Hugging Face."""

import functools
from typing import Any

from .base import Patch


def _absent_if_missing(download: Any) -> Any:
    from vllm import envs

    if not envs.VLLM_USE_MODELSCOPE:
        return download
    from modelscope.hub.errors import NotExistError

    @functools.wraps(download)
    def try_download(*args: Any, **kwargs: Any) -> Any:
        try:
            return download(*args, **kwargs)
        except NotExistError:
            return None

    return try_download


PATCH = Patch(
    name="modelscope_files",
    target="vllm.transformers_utils.repo_utils:_try_download_from_hf_hub",
    parameters=("model", "file_name", "revision"),
    backends=("cpu", "ascend"),
    why="vLLM looks for optional files, such as DFlash's mask, and expects Hugging Face's errors.",
    remove_when="vLLM catches ModelScope's error too.",
    replace=_absent_if_missing,
)
