import pytest
import torch
import torch.nn.functional as F

from tests.ut import op_cases
from vllm_volley import ops
from vllm_volley.backends.cpu.products import Product
from vllm_volley.ops.cpu import library
from vllm_volley.ops.cpu.packing import pack, pack_quantized, quantize
from vllm_volley.ops.linear import unpack
from vllm_volley.ops.weight_formats import FLOAT8, INT4, INT8, TO_INT8, Quantized, Rounding

GUARD = 256
TOLERANCE = {torch.float32: 2e-5, torch.bfloat16: 2e-2, torch.float16: 2e-3}


def guarded(tensor):
    """A copy of the tensor in the middle of a larger buffer, and that buffer."""
    buffer = torch.full((tensor.numel() + 2 * GUARD,), 123, dtype=tensor.dtype)
    return buffer[GUARD:-GUARD].view(tensor.shape).copy_(tensor), buffer


@pytest.mark.parametrize("case", op_cases.CASES, ids=str)
def test_cpu_implementation_matches_the_reference_and_writes_nothing_else(case, instruction_set):
    torch.manual_seed(0)
    expected = case.make_arguments()
    actual, buffers = dict(expected), {}
    for name in case.op.writes:
        if expected[name] is not None:
            actual[name], buffers[name] = guarded(expected[name])

    case.op(**actual)
    is_fine = expected.get("weight_format") == "fine_int8"
    if is_fine and "amx" in instruction_set and expected["x"].dtype == torch.bfloat16:
        expected["weight_format"] = "int8"  # AMX does not round the inputs.
    case.op.reference(**expected)

    for name, buffer in buffers.items():
        tolerance = TOLERANCE[buffer.dtype]
        torch.testing.assert_close(
            actual[name],
            expected[name],
            atol=tolerance,
            rtol=tolerance,
            equal_nan=case.op is ops.silu_and_mul,
        )
        assert (buffer[:GUARD] == 123).all()
        assert (buffer[-GUARD:] == 123).all()


@pytest.mark.parametrize("case", {case.op: case for case in op_cases.CASES}.values(), ids=str)
def test_op_survives_torch_compile(case):
    torch.manual_seed(0)
    eager = case.make_arguments()
    torch.manual_seed(0)
    compiled = case.make_arguments()
    case.op(**eager)
    torch.compiler.reset()  # It would compile the same lambda at most eight times.
    torch.compile(lambda given: case.op(**given), backend="aot_eager", fullgraph=True)(compiled)
    for name in case.op.writes:
        torch.testing.assert_close(compiled[name], eager[name], equal_nan=True)


@pytest.mark.parametrize("dtype", op_cases.FLOATS)
def test_packing_keeps_every_weight(dtype, instruction_set):
    weight = op_cases.randn(dtype, 130, 1203)
    restored = unpack(pack(weight))
    assert torch.equal(restored, F.pad(weight, (0, 5, 0, len(restored) - 130)))


@pytest.mark.parametrize("dtype", TOLERANCE)
def test_one_stream_and_four_give_the_same_bits(dtype, instruction_set, monkeypatch):
    torch.manual_seed(0)
    x = op_cases.randn(dtype, 13, 1203)
    outs, matrices = torch.empty(2, 13, 130, dtype=dtype), []
    for out, streams in zip(outs, (1, 4), strict=True):
        monkeypatch.setattr(library, "num_streams", lambda streams=streams: streams)
        torch.manual_seed(1)
        packed = op_cases.packed(dtype, 130, 1203)
        assert len(packed.weights) == streams
        ops.linear(out, x, None, *packed)
        matrices.append(unpack(packed))
    assert torch.equal(*outs)
    assert torch.equal(*matrices)


def test_bfloat16_products_are_summed_in_float32(instruction_set):
    """Each sum is 2**-14, which takes every bit of the products and 23 bits of the running sum."""
    weight = torch.tensor([[256, 0, 1 + 2**-7, 0, -1 - 2**-6, 0, -256, 0]], dtype=torch.bfloat16)
    x = torch.tensor([[1, 0, 1 + 2**-7, 0, 1, 0, 1, 0]], dtype=torch.bfloat16)
    for shift in (0, 1):
        out = torch.empty(1, 1, dtype=torch.bfloat16)
        ops.linear(out, x.roll(shift, 1), None, *pack(weight.roll(shift, 1)))
        assert out.item() == 2**-14


@pytest.mark.parametrize("fault", [torch.nan, torch.inf])
@pytest.mark.parametrize("place", ["input", "weight"])
@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_rounding_to_integers_does_not_hide_a_fault(kind, place, fault, instruction_set):
    x, weight, out = torch.ones(2, 300), torch.ones(2, 300), torch.empty(2, 2)
    (x if place == "input" else weight)[1, 200] = fault
    ops.linear(out, x, None, *pack_quantized(op_cases.QUANTIZED[kind](weight)))
    spoiled = out.isnan() if place == "input" else out.isnan().T
    assert spoiled.tolist() == [[False, False], [True, True]]


def test_an_int8_outlier_blurs_only_its_own_chunk(instruction_set):
    torch.manual_seed(0)
    weight = torch.rand(70, 301) * 2 - 1
    weight[5, 0], weight[6] = 1000, 0
    error = quantize(weight, TO_INT8).values() - weight
    assert error[5, :128].abs().max() <= 1000 / 253
    error[5, :128] = 0
    assert error.abs().max() <= 1 / 253  # Half a step, with its scale in bfloat16.


@pytest.mark.parametrize(("has_zeros", "most"), [(False, 0.084), (True, 0.077)])
def test_searching_for_a_scale_beats_fitting_the_extremes(has_zeros, most, instruction_set):
    """On normal weights, fitting the extremes leaves 0.086, or 0.078 with zero points."""
    torch.manual_seed(0)
    weight = torch.randn(200, 1000)
    error = quantize(weight, Rounding(INT4, 32, has_zeros)).values() - weight
    assert error.square().mean().sqrt() < most
    assert not quantize(0 * weight, Rounding(INT4, 32, has_zeros)).values().abs().max() > 1e-29


def test_four_bits_keep_an_outlier_within_a_percent(instruction_set):
    torch.manual_seed(0)
    weight = torch.randn(500, 32)
    weight[:, 3] = 8
    assert (quantize(weight, Rounding(INT4, 32)).values()[:, 3] - 8).abs().mean() < 0.08


@pytest.mark.parametrize("kind", op_cases.QUANTIZED)
@pytest.mark.parametrize("inputs", [slice(None), slice(40, 300), slice(150, 170)], ids=str)
def test_any_share_of_the_inputs_multiplies_by_exactly_its_weights(kind, inputs, instruction_set):
    torch.manual_seed(0)
    whole = op_cases.QUANTIZED[kind](torch.randn(70, 384))
    expected = whole.values()[3:, inputs].T
    out = torch.empty(expected.shape)
    packed = pack_quantized(whole.part(slice(3, None), inputs))
    ops.linear(out, torch.eye(len(out)), None, *packed)
    torch.testing.assert_close(out, expected, atol=1e-6 * expected.abs().max(), rtol=1e-6)


@pytest.mark.parametrize("kind", op_cases.QUANTIZED)
def test_in_bfloat16_a_weight_is_within_one_step_and_unbiased(kind, instruction_set):
    torch.manual_seed(0)
    matrix = op_cases.QUANTIZED[kind](torch.randn(70, 384))
    expected, out = matrix.values().T, torch.empty(384, 70, dtype=torch.bfloat16)
    ops.linear(out, torch.eye(384, dtype=out.dtype), None, *pack_quantized(matrix))
    torch.testing.assert_close(out.float(), expected, atol=1e-4, rtol=2**-7)
    assert abs(out.float().abs().sum() / expected.abs().sum() - 1) < 1e-3


def test_a_product_is_right_after_torch_has_used_amx(instruction_set):
    arguments = op_cases.linear(torch.bfloat16, "original", 13, 200, 70)
    ops.linear(**arguments)
    before = arguments["out"].clone()
    F.linear(*torch.ones(2, 40, 256, dtype=torch.bfloat16))
    ops.linear(**arguments)
    assert torch.equal(arguments["out"], before)


@pytest.mark.parametrize("kind", op_cases.QUANTIZED)
def test_the_largest_codes_and_inputs_do_not_overflow(kind, instruction_set):
    matrix = op_cases.QUANTIZED[kind](torch.randn(3, 2048))
    top = {"float8": 126, "float4": 7}.get(matrix.format.name, 2**matrix.format.bits - 1)
    matrix.codes[:], matrix.scales[:] = top, 1
    x, out = torch.tensor([[1.0], [-1]]).repeat(1, 2048), torch.empty(2, 3)
    ops.linear(out, x, None, *(packed := pack_quantized(matrix)))
    if packed.weight_format == "fine_int8":  # A pair sums to 127, so each is 63.5, rounded up.
        x *= 64 / 63.5
    torch.testing.assert_close(out, x @ matrix.values().T, atol=0.01, rtol=1e-5)


def test_every_float8_value_converts_as_in_torch(instruction_set):
    codes = torch.tensor([[code] for code in range(256) if code & 127 != 127], dtype=torch.uint8)
    matrix = Quantized(FLOAT8, codes, torch.ones(254, 1), None, torch.tensor([0]))
    ops.linear(out := torch.empty(1, 254), torch.ones(1, 1), None, *pack_quantized(matrix))
    assert out.T.equal(codes.view(torch.float8_e4m3fn).float())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_half_precision_value_converts_as_in_torch(dtype, instruction_set):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)[:, None]
    weight = torch.tensor([[1], [1.5], [0.3333], [1e-3], [300]], dtype=dtype)
    out = torch.empty(len(x), len(weight), dtype=dtype)
    ops.linear(out, x, None, *pack(weight))
    products = x.float() * weight.float().T
    if instruction_set in ("avx512_amd", "amx") and dtype == torch.bfloat16:  # Subnormals are zero.
        products[(x.abs() < 2**-126) | (products.abs() < 2**-126)] = 0
    expected = products.to(dtype)
    torch.testing.assert_close(out, expected, atol=0, rtol=0, equal_nan=True)


def test_attention_reference_agrees_with_torch():
    torch.manual_seed(0)
    query, key, value = torch.randn(40, 4, 8), torch.randn(40, 2, 8), torch.randn(40, 2, 8)
    table, at = torch.tensor([[2, 0, 1]], dtype=torch.int32), torch.arange(40)
    cache, out = torch.zeros(3, 2, 16, 16), torch.empty(10, 32)
    ops.write_kv.reference(
        cache, key.flatten(1), value.flatten(1), table[0, at // 16] * 16 + at % 16
    )
    ops.paged_attention.reference(
        out, query[30:].flatten(1), cache, torch.tensor([0, 10]), torch.tensor([40]), table, 1, 0, 7
    )
    expected = F.scaled_dot_product_attention(
        *(x.transpose(0, 1) for x in (query, key, value)),
        attn_mask=torch.ones(40, 40, dtype=torch.bool).tril().triu(-6),
        scale=1,
        enable_gqa=True,
    )
    torch.testing.assert_close(out, expected.transpose(0, 1).flatten(1)[30:])


@pytest.mark.parametrize("part", ["key", "value"])
@pytest.mark.parametrize("window", [0, 9])
def test_in_the_reference_too_an_overflow_reaches_only_the_rows_that_attend_to_it(window, part):
    torch.manual_seed(0)
    op_cases.check_overflow(ops.paged_attention.reference, torch.float32, 2, window, part)


def test_refining_touches_only_the_panels_with_the_largest_estimates(instruction_set):
    torch.manual_seed(0)
    width, x = library.active().volley_panel_width(), torch.randn(2, 40)
    product = Product(op_cases.packed(torch.float32, 5 * width + 3, 40), 5 * width + 3)
    out = torch.full((2, product.outputs), -50.0)
    out[0, -1], out[0, 0], out[1, width + 2], out[1, 3 * width] = -7, torch.nan, 1, torch.nan
    expected, exact = out.clone(), product(x, None)
    for row, place in enumerate([slice(5 * width, None), slice(width, 2 * width)]):
        expected[row, place] = exact[row, place]
    library.call("refine", *product.arguments(out, x, None), 1)
    torch.testing.assert_close(out, expected, atol=0, rtol=0, equal_nan=True)


def test_only_int8_groups_of_one_block_take_8_bit_inputs():
    def packed_as(size, inputs=slice(None)):
        matrix = quantize(torch.ones(3, 256), Rounding(INT8, size)).part(slice(None), inputs)
        return pack_quantized(matrix).weight_format

    assert [packed_as(32), packed_as(64)] == ["fine_int8", "int8"]
    assert packed_as(128, slice(96, None)) == "int8"
