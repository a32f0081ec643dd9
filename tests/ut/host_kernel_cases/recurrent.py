"""The bookkeeping of recurrent states. The copies are patches, held to the same originals."""

from types import SimpleNamespace

import torch
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.worker import mamba_utils
from vllm.v1.worker.gpu.model_states.mamba_hybrid import MambaHybridModelState
from vllm.v1.worker.utils import KVBlockZeroer

from tests.ut.host_kernel_cases.common import CPU, case, int32, step

CHANNELS, TAPS, K = 20, 3, 3


@case
def moving_state():
    """Four requests decode across many blocks of four tokens, in two cache groups."""
    requests, block_size, width = step().states, 4, 16
    tables = (1 + torch.randperm(2 * 6 * width)).int().view(2, 6, width)
    conv, temporal = torch.randn(200, TAPS - 1 + K, CHANNELS), torch.randn(200, 9).half()
    context = mamba_utils.MambaSpecDecodeGPUContext(
        state_base_addrs=torch.tensor([conv.data_ptr(), temporal.data_ptr()]),
        state_block_strides=torch.tensor([conv[0].nbytes, temporal[0].nbytes]),
        state_elem_sizes=int32([4, 2]),
        state_inner_sizes=torch.tensor([CHANNELS, 7]),
        state_conv_widths=int32([TAPS - 1 + K, 0]),
        state_group_indices=int32([1, 0]),
        state_dim_row_count=int32([0, 0]),
        state_dim_row_stride=torch.tensor([0, 0]),
        block_size=block_size,
        num_states=2,
        mamba_group_ids=[0, 1],
        num_groups=2,
        num_accepted_tokens_snapshot=int32([0] * 6),
        block_table_ptrs=torch.tensor([table.data_ptr() for table in tables]),
        aligned_index_block_table_ptrs=None,
        block_table_stride_req=width,
        is_initialized=True,
    )
    state = SimpleNamespace(
        prefix_caching=True,
        recoverssm=None,
        num_accepted_tokens_gpu=int32([1] * 6),
        _mamba_ctx=context,
        _mamba_state_idx_gpu=int32([-1] * 6),
        _mamba_src_col_gpu=int32([-1] * 6),
        _mamba_src_off_gpu=int32([0] * 6),
        _publish_replayssm_trackers=lambda *_: None,
    )
    computed, outputs = int32([0] * 6), []
    for turn in range(5):
        rows = torch.randint(1, K + 2, (4,), dtype=torch.int32)
        accepted = (torch.rand(4) * rows).int() + 1 if turn else torch.ones_like(rows)
        requests[1] = -1 if turn == 3 else 1
        batch = SimpleNamespace(
            num_reqs=4, idx_mapping=requests, query_start_loc=int32([0, *rows.cumsum(0)])
        )
        MambaHybridModelState.preprocess_state(state, batch, None, None, computed)
        computed[requests[requests >= 0]] += (accepted if turn else rows)[requests >= 0]
        MambaHybridModelState.postprocess_state(state, requests, accepted, computed)
        outputs += [tensor.clone() for tensor in (conv, temporal, state.num_accepted_tokens_gpu)]
    return outputs


@case
def zeroing_new_blocks():
    caches = torch.randn(6, 2, 2, 16, 8)
    spec = AttentionSpec(block_size=16, num_kv_heads=2, head_size=4, dtype=torch.float32)
    group = SimpleNamespace(
        kv_cache_spec=spec, kv_cache_group_id=0, layer_names=["a"], kernel_block_stride=0
    )
    layers = {"a": SimpleNamespace(kv_cache=caches[:, 1])}
    KVBlockZeroer(CPU, [group], [16], layers, 6).zero_block_ids([4, 1])
    return [caches]
