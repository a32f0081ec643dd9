"""On CUDA a hybrid drafter's layers are vLLM's own. Their builders must read its slots rightly."""

from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from vllm.v1.attention.backends.gdn_attn import GDNAttentionBackend
from vllm.v1.attention.backends.registry import MambaAttentionBackendEnum as Kind
from vllm.v1.attention.backends.short_conv_attn import ShortConvAttentionBackend

from vllm_volley.spec_decode.worker.passes import states


def metadata_of(config, backend, kind, rows, lengths):
    layer = mock.Mock(mamba_type=kind, get_attn_backend=lambda: backend)
    layer.get_state_shape.return_value = [(3, 8)]
    layer.get_state_dtype.return_value = (torch.float32,)
    starts = np.cumsum([0, *rows], dtype=np.int32)
    buffers = SimpleNamespace(
        query_start_loc=torch.from_numpy(starts), seq_lens=torch.tensor(lengths).int()
    )
    speculator = mock.Mock(vllm_config=config, input_buffers=buffers, device=torch.device("cpu"))
    speculator.max_model_len, speculator.max_num_reqs = 256, 4
    with mock.patch.object(states, "get_layers_from_vllm_config", return_value={"layer": layer}):
        pool = states.States(speculator, 1 << 30)
    pool.bind()
    pool.claim(np.arange(4), range(4))
    slots = pool.slots_of(np.array([2, 0, 3]), np.array([False, True, False]))
    return pool.metadata(slots, starts, np.array(lengths))["layer"]


@pytest.mark.parametrize("rows", [[1, 1, 1], [1, 4, 2], [4, 1, 2]])
def test_each_request_resumes_from_its_own_slot_unless_its_text_starts(rows, configure):
    config, lengths = configure(drafter={}), [30, 9, rows[2]]
    delta = metadata_of(config, GDNAttentionBackend, Kind.GDN_ATTN, rows, lengths)
    short = metadata_of(config, ShortConvAttentionBackend, Kind.SHORT_CONV, rows, lengths)
    parts = short.state_indices_tensor_d.flatten(), short.state_indices_tensor_p
    assert delta.non_spec_state_indices_tensor.tolist() == torch.cat(parts).tolist() == [5, 2, 7]
    for found in (delta, short):
        assert found.num_decode_tokens + found.num_prefill_tokens == sum(rows)
    if max(rows) > 1:
        assert delta.has_initial_state.tolist() == [True, True, False]
        assert short.has_initial_states_p.tolist() == [True, True, False][short.num_decodes :]
