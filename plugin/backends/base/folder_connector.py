"""A KV connector that shares prompts' blocks through a folder: a file for each block and rank.

A file is named by vLLM's hash of its block, which covers the text before it, the adapter, the
pictures and the cache salt. It is written before its request's first token is returned.
"""

import hashlib
import os
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import vllm
from torch import Tensor
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.logger import init_logger
from vllm.platforms import current_platform
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request

from ...disk import write_whole
from ...runtime import logger
from ...spec_decode.config import spec
from .connectors import FOLDER

# The key of the setting that limits the files, and its default.
MOST_BYTES, DEFAULT_MOST_BYTES = "max_bytes", 4 << 30
# A file's name, less its rank, and a block's id.
Move = tuple[str, int]


@dataclass
class Moves(base.KVConnectorMetadata):
    # By request.
    loads: dict[str, list[Move]] = field(default_factory=dict)
    saves: list[Move] = field(default_factory=list)


def _kind_of_engine(config: VllmConfig) -> str:
    """Engines share blocks only if they would compute the same, and lay them out alike."""
    parallel, drafting = config.parallel_config, config.speculative_config
    facts = [vllm.__version__, current_platform.device_type, config.cache_config.block_size]
    facts += [parallel.tensor_parallel_size, parallel.pipeline_parallel_size]
    for model in filter(None, (config.model_config, drafting and drafting.draft_model_config)):
        facts += [model.model, model.revision, model.dtype, model.hf_overrides]
        facts += [model.quantization, model.quantization_config]
    if found := spec.find(drafting):
        facts += [found.drafter, found.has_own_positions, drafting.draft_tensor_parallel_size]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(4)


class FolderConnector(base.KVConnectorBase_V1):
    def __init__(self, vllm_config: VllmConfig, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self.transfer, self.parallel = vllm_config.kv_transfer_config, vllm_config.parallel_config
        self.folder = Path(
            self.transfer.get_from_extra_config(FOLDER, None), _kind_of_engine(vllm_config)
        )
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # Blocks reveal their text.
        if not os.access(self.folder, os.R_OK | os.X_OK):
            raise ValueError(f"{self.folder} cannot be read. Run all engines as the same user.")
        self.block_size = vllm_config.cache_config.block_size
        # The scheduler's: the coming step's moves, each request's first block that it lacks, and
        # the requests whose prompts are being computed.
        self.moves = Moves()
        self.firsts: dict[str, int] = {}
        # A request loads once, or a file that can be neither read nor deleted would hold it up.
        self.has_loaded: set[str] = set()
        self.prompts: dict[str, tuple[Request, list[int]]] = {}
        # A worker's: the requests and the blocks that it is yet to report.
        self.loaded: set[str] = set()
        self.failed: set[int] = set()
        if role == base.KVConnectorRole.SCHEDULER:
            logger.info("Blocks of the KV cache are shared through %s.", self.folder)

    # In the scheduler.

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int, bool]:
        """Loads count as asynchronous, so that no step computes from a block that failed."""
        first = end = self.firsts[request.request_id] = num_computed_tokens // self.block_size
        most = min(len(request.block_hashes), (request.num_tokens - 1) // self.block_size)
        if not (request.skip_reading_external_kv or request.request_id in self.has_loaded):
            while end < most and self._is_stored(request.block_hashes[end].hex()):
                end += 1
        return (end - first) * self.block_size, end > first

    def update_state_after_alloc(
        self, request: Request, blocks: Any, num_external_tokens: int
    ) -> None:
        (ids,), name = blocks.get_block_ids(), request.request_id
        if num_external_tokens:
            self.has_loaded.add(name)
            first = self.firsts[name]
            wanted = range(first, first + num_external_tokens // self.block_size)
            self.moves.loads[name] = [(request.block_hashes[it].hex(), ids[it]) for it in wanted]
        elif self.transfer.is_kv_producer:
            self.prompts[name] = request, list(ids)

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> Moves:
        running = scheduler_output.scheduled_cached_reqs
        for name, added in zip(running.req_ids, running.new_block_ids, strict=True):
            if added and name in self.prompts:
                self.prompts[name][1].extend(added[0])
        new = {it.req_id for it in scheduler_output.scheduled_new_reqs}
        for name, count in scheduler_output.num_scheduled_tokens.items():
            if name in self.prompts:
                self.moves.saves += self._completed(name, count, name in new)
        moves, self.moves = self.moves, Moves()
        return moves

    def _completed(self, name: str, num_tokens: int, is_new: bool) -> Iterator[Move]:
        """The prompt's blocks that this step fills. In its first, also those that were cached."""
        request, ids = self.prompts[name]
        begin = request.num_computed_tokens
        if (end := min(begin + num_tokens, request.num_prompt_tokens)) == request.num_prompt_tokens:
            del self.prompts[name]
        hashes = request.block_hashes[: end // self.block_size]
        for index in range(0 if is_new else begin // self.block_size, len(hashes)):
            if not self._is_stored(key := hashes[index].hex()):
                yield key, ids[index]

    def _is_stored(self, key: str) -> bool:
        return all((self.folder / f"{key}.{it}").exists() for it in range(self.parallel.world_size))

    def request_finished(self, request: Request, block_ids: list[int]) -> tuple[bool, None]:
        self.firsts.pop(request.request_id, None)
        self.has_loaded.discard(request.request_id)
        self.prompts.pop(request.request_id, None)
        return False, None

    # In each worker.

    def register_kv_caches(self, kv_caches: dict[str, Tensor]) -> None:
        self.caches = [kv_caches[name] for name in sorted(kv_caches)]
        self.sizes = [cache[0].nbytes for cache in self.caches]
        self.rank = self.parallel.rank % self.parallel.world_size
        most = int(self.transfer.get_from_extra_config(MOST_BYTES, DEFAULT_MOST_BYTES))
        self.most_files = most // self.parallel.world_size // sum(self.sizes)
        # Those that it found or wrote, least recently used first.
        found = sorted(self.folder.glob(f"*.{self.rank}"), key=lambda it: it.stat().st_mtime)
        self.files = dict.fromkeys(found)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        for name, moves in self._get_connector_metadata().loads.items():
            self.failed.update(block for key, block in moves if not self._load(key, block))
            self.loaded.add(name)

    def _load(self, key: str, block: int) -> bool:
        file = self.folder / f"{key}.{self.rank}"
        try:
            data = file.read_bytes()
            if len(data) != sum(self.sizes) + 4 or data[-4:] != _checksum(data[:-4]):
                file.unlink()
                raise OSError(f"{file} is damaged")
        except OSError as error:
            logger.warning("A block is computed again, since it cannot be loaded: %s.", error)
            return False
        pages = torch.frombuffer(bytearray(data[:-4]), dtype=torch.uint8).split(self.sizes)
        for cache, page in zip(self.caches, pages, strict=True):
            cache[block].copy_(page.view(cache.dtype).view(cache.shape[1:]))
        if file in self.files:
            self.files[file] = self.files.pop(file)
        return True

    def wait_for_save(self) -> None:
        """It comes after the drafter's pass, so a block has draft KV too."""
        try:
            for key, block in self._get_connector_metadata().saves:
                pages = torch.cat([it[block].flatten().view(torch.uint8) for it in self.caches])
                data, file = pages.cpu().numpy().tobytes(), self.folder / f"{key}.{self.rank}"
                self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                write_whole(file, data + _checksum(data))
                self.files[file] = None
                while len(self.files) > self.most_files:
                    (oldest := next(iter(self.files))).unlink(missing_ok=True)
                    del self.files[oldest]
        except OSError as error:
            init_logger(logger.name).warning_once(
                "Blocks cannot be saved in %s: %s.", str(self.folder), error.strerror
            )

    def get_finished(self, finished_req_ids: set[str]) -> tuple[None, set[str]]:
        loaded, self.loaded = self.loaded, set()
        return None, loaded

    def get_block_ids_with_load_errors(self) -> set[int]:
        failed, self.failed = self.failed, set()
        return failed

    def wait_for_layer_load(self, layer_name: str) -> None:
        """All layers are loaded together."""

    def save_kv_layer(self, *args: Any, **kwargs: Any) -> None:
        """And saved together."""
