import pytest
import torch

from tests.ut import op_cases
from vllm_volley import ops
from vllm_volley.ops.cpu.decoder import Decoder, Layer, PagedBatch, Projection

WIDTH, INNER, HEAD_SIZE, QUERY, KV = 72, 100, 24, 96, 48


def make_layer(dtype, weight_format, window):
    def projection(outputs, inputs):
        weights = op_cases.packed(dtype, outputs, inputs, weight_format)
        return Projection(weights, op_cases.randn(dtype, outputs), outputs)

    return Layer(
        attention_norm=op_cases.randn(dtype, WIDTH),
        qkv=projection(QUERY + 2 * KV, WIDTH),
        cos_sin=op_cases.rotary(dtype, 1, 1, HEAD_SIZE, HEAD_SIZE)["cos_sin"],
        cache=op_cases.randn(dtype, 4, KV // HEAD_SIZE, 16, 2 * HEAD_SIZE),
        scale=0.2,
        window=window,
        attention_out=projection(WIDTH, QUERY),
        mlp_norm=op_cases.randn(dtype, WIDTH),
        gate_up=projection(2 * INNER, WIDTH),
        down=projection(WIDTH, INNER),
        epsilon=0.01,
    )


def run_op_by_op(layer, hidden, residual, positions, batch):
    def apply(op, width, *arguments):
        out = hidden.new_empty(len(hidden), width)
        op(out, *arguments)
        return out

    def project(projection, x):
        return apply(ops.linear, projection.outputs, x, projection.bias, *projection.packed)

    cache = layer.cache.clone()
    normed = apply(ops.rms_norm, WIDTH, hidden, residual, layer.attention_norm, layer.epsilon)
    query, key, value = project(layer.qkv, normed).split([QUERY, KV, KV], dim=1)
    for x in (query, key):
        ops.rotary(x, positions, layer.cos_sin, HEAD_SIZE)
    ops.write_kv(cache, key, value, batch.slot_mapping)
    paging = cache, batch.query_start_loc, batch.seq_lens, batch.block_table
    attended = apply(ops.paged_attention, QUERY, query, *paging, layer.scale, 0, layer.window)
    hidden = project(layer.attention_out, attended)
    normed = apply(ops.rms_norm, WIDTH, hidden, residual, layer.mlp_norm, layer.epsilon)
    return project(layer.down, apply(ops.silu_and_mul, INNER, project(layer.gate_up, normed)))


@pytest.mark.parametrize("weight_format", op_cases.FORMATS)
@pytest.mark.parametrize("dtype", op_cases.FLOATS)
def test_fused_decoder_gives_the_bits_of_its_ops(dtype, weight_format, instruction_set):
    torch.manual_seed(0)
    layers = [make_layer(dtype, weight_format, window) for window in (0, 5)]
    positions = torch.tensor([*range(20), 30])
    request = torch.tensor([0] * 20 + [1])
    starts, lengths = torch.tensor([0, 20, 21]).int(), torch.tensor([20, 31]).int()
    batches = [
        PagedBatch(starts, lengths, table, table[request, positions // 16] * 16 + positions % 16)
        for table in torch.tensor([[[0, 1], [2, 3]], [[3, 0], [1, 2]]], dtype=torch.int32)
    ]
    embeddings = op_cases.randn(dtype, 21, WIDTH)

    expected, residual = embeddings, torch.zeros_like(embeddings)
    sums = [embeddings]
    for layer, batch in zip(layers, batches, strict=True):
        expected = run_op_by_op(layer, expected, residual, positions, batch)
        sums.append(expected + residual)

    for taps in ((), (1,), (2, 0, 1)):
        fused = Decoder(layers)(embeddings, positions, batches, taps)
        wanted = expected, residual, [sums[tap] for tap in sorted(taps)]
        torch.testing.assert_close(fused, wanted, atol=0, rtol=0)
