import pytest
import torch

from tests.ut import op_cases
from vllm_volley.ops.cpu import kernels
from vllm_volley.ops.cpu.pool import Pool
from vllm_volley.ops.cpu.recording import Recording


@pytest.fixture(autouse=True)
def _as_in_an_engine():
    torch.manual_seed(0)
    with torch.inference_mode():
        yield


def record(function, *inputs, pool=None):
    """Returns the recording, and where each replay leaves the result."""
    recording = Recording(pool := pool or Pool())
    with recording.running():
        result = function(*inputs)
    return recording, pool.alias(result)


def check_replays(function, *inputs):
    recording, result = record(function, *inputs)
    assert not recording.obstacle
    for _ in range(2):
        for tensor in inputs:
            tensor.copy_(torch.randn(tensor.shape) * 8)
        recording.replay()
        torch.testing.assert_close(result, function(*inputs), atol=0, rtol=0)
    return recording


def rotated_by_halves(x, y):
    heads = x.view(1, 5, 2, 18).transpose(1, 2)
    first, second = heads.chunk(2, -1)
    turned = heads * y[:, :18] + torch.cat([-second, first], dim=-1) * y[:, 18:]
    return turned.transpose(1, 2).reshape(5, 36)


def in_place(x, y):
    out = x.clone()
    out += y
    out[:, 3:] *= y[0, 3:]
    out[1:, :7] = y[:4, 7:14]
    return out


NATIVE = [
    rotated_by_halves,
    in_place,
    lambda x, y: (x.float() - y.float()).to(torch.float16).to(x.dtype),
    lambda x, y: torch.cat([x, y]) + torch.tensor([0.5] * 36, dtype=x.dtype),
]
IN_TORCH = [
    lambda x, y: torch.add(x, y, alpha=3) * 0.3 + 1,
    lambda x, y: x * torch.nn.functional.one_hot(y.argmax(1), 36),
    lambda x, y: x * y[:, :1] + y.float(),
    lambda x, y: x.T.contiguous() + y.sort(1).values.T,
    lambda x, y: x[y[:, 0].argsort()].masked_fill_(y > 0, 2),
    lambda x, y: torch.cat([x, x.new_zeros(0)]) + torch.mul(x, y, out=torch.empty_like(x)),
    lambda x, y: (x.view(5, 2, 2, 3, 3) + y.view(5, 2, 2, 3, 3)).long() + 1,
]


@pytest.mark.parametrize("function", NATIVE)
@pytest.mark.parametrize("dtype", op_cases.FLOATS)
def test_common_ops_replay_in_one_native_call_with_torchs_bits(dtype, function, instruction_set):
    x, y = op_cases.randn(dtype, 2, 5, 36)
    assert len(check_replays(function, x, y).steps) == 1


@pytest.mark.parametrize("function", IN_TORCH)
def test_other_ops_replay_in_torch(function):
    check_replays(function, *op_cases.randn(torch.bfloat16, 2, 5, 36))


@pytest.mark.parametrize("case", {case.op: case for case in op_cases.CASES}.values(), ids=str)
def test_each_kernel_replays_with_its_own_bits(case, instruction_set):
    arguments = case.make_arguments()
    written = [arguments[name] for name in case.op.writes if arguments[name] is not None]
    before = [tensor.clone() for tensor in written]
    recording, _ = record(lambda: case.op(**arguments) or written[0])
    expected = [tensor.clone() for tensor in written]
    for tensor, values in zip(written, before, strict=True):
        tensor.copy_(values)
    recording.replay()
    assert len(recording.steps) == 1
    torch.testing.assert_close(written, expected, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * x[0, 0].item(),
        lambda x: x * x[0].tolist()[0],
        lambda x: x * float(x.numpy().sum()),
        lambda x: x[: x[0].argmax()],
        lambda x: x if x[0, 0] > 0 else -x,
        lambda x: x if x.equal(-x) else -x,
        lambda x: x[x > 0],
        lambda x: x.nonzero(),
        lambda x: torch.nn.functional.one_hot(x.argmax(1)),
        lambda x: x.clone().unsqueeze_(0),
    ],
)
def test_a_pass_that_depends_on_values_is_run_and_reported(function):
    x = torch.randn(3, 4)
    recording, result = record(function, x)
    assert recording.obstacle
    assert result.equal(function(x))


def test_layers_and_recordings_share_memory_and_a_kept_tensor_is_noticed():
    def layers(x):
        for _ in range(20):
            x = x + x * x * 0.01
        return x

    pool, inputs = Pool(), [torch.randn(4, 32), torch.randn(3, 32)]
    recorded = [record(layers, x, pool=pool) for x in inputs]
    assert (len(pool.by_address), pool.is_in_use) == (3, False)
    for x, (recording, result) in zip(inputs, recorded, strict=True):
        recording.replay()
        assert result.equal(layers(x))
    kept = []
    record(lambda x: kept.append((x + x)[1:]) or x, inputs[0], pool=pool)
    assert pool.is_in_use


def test_a_replay_reports_a_kernels_error(instruction_set):
    arguments = op_cases.rotary(torch.float32, 3, 2, 16, 16)
    recording, _ = record(lambda: kernels.rotary(**arguments) or arguments["x"])
    arguments["positions"][0] = -1
    with pytest.raises(IndexError, match="outside the rotary table"):
        recording.replay()
