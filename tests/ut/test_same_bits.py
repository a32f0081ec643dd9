"""Speculation changes how many tokens are computed together, which must not change any result."""

import pytest
import torch

from tests.ut import op_cases
from vllm_volley import ops
from vllm_volley.patch import ledger, sigmoid

pytestmark = [
    pytest.mark.usefixtures("instruction_set"),
    pytest.mark.parametrize("dtype", op_cases.FLOATS),
]


@pytest.fixture(autouse=True)
def _seeded_with_threads_restored():
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize("weight_format", op_cases.FORMATS)
def test_linear_row_does_not_depend_on_the_other_rows_or_the_threads(dtype, weight_format):
    whole = op_cases.linear(dtype, weight_format, 101, 700, 200)
    ops.linear(**whole)
    for count in [*range(1, 34), 60]:
        torch.set_num_threads(1 + count % 3)
        rows = slice(count, 2 * count)
        part = whole | {"x": whole["x"][rows], "out": torch.empty_like(whole["out"][rows])}
        ops.linear(**part)
        assert torch.equal(part["out"], whole["out"][rows])


@pytest.mark.parametrize("weight_format", op_cases.FORMATS)
def test_linear_row_is_the_same_in_a_long_prompt_of_wide_rows(dtype, weight_format):
    whole = op_cases.linear(dtype, weight_format, 530, 2100, 70)
    ops.linear(**whole)
    for rows in slice(0, 1), slice(174, 179), slice(529, 530):
        part = whole | {"x": whole["x"][rows], "out": torch.empty_like(whole["out"][rows])}
        ops.linear(**part)
        assert torch.equal(part["out"], whole["out"][rows])


def test_an_adapters_row_does_not_depend_on_the_other_rows_or_their_adapters(dtype):
    whole = op_cases.add_low_rank(dtype, 60, 200, 16, (70, 24))
    before = whole["out"].clone()
    ops.add_low_rank(**whole)
    assert not torch.equal(whole["out"], before)
    for count in range(1, 20):
        torch.set_num_threads(1 + count % 3)
        rows = slice(count, 2 * count)
        part = whole | {name: whole[name][rows] for name in ("x", "slots")}
        ops.add_low_rank(**part | {"out": (out := before[rows].clone())})
        assert torch.equal(out, whole["out"][rows])


@pytest.mark.parametrize("window", [0, 40])
@pytest.mark.parametrize("kv_heads", [6, 2])
def test_attention_row_is_the_same_in_prefill_decode_and_verification(dtype, kv_heads, window):
    whole = op_cases.paged_attention(dtype, 6, kv_heads, 64, 16, window, 0.0)
    ops.paged_attention(**whole)
    (first_row, _), (num_rows, length) = op_cases.MIXED_BATCH[:2]
    for count in (1, 2, 6):
        for end in range(count, num_rows + 1):
            rows = slice(first_row + end - count, first_row + end)
            part = whole | {
                "out": torch.empty_like(whole["out"][rows]),
                "query": whole["query"][rows],
                "query_start_loc": torch.tensor([0, count], dtype=torch.int32),
                "seq_lens": torch.tensor([length - num_rows + end], dtype=torch.int32),
                "block_table": whole["block_table"][1:2],
            }
            ops.paged_attention(**part)
            assert torch.equal(part["out"], whole["out"][rows])


@pytest.mark.parametrize("part", ["key", "value", "both, as in latent attention"])
@pytest.mark.parametrize(("kv_heads", "window"), [(6, 0), (1, 0), (2, 9), (6, 2)])
def test_an_overflow_reaches_only_the_rows_that_attend_to_it(dtype, kv_heads, window, part):
    """A rejected draft may overflow, and it stays in the cache until it is overwritten."""
    op_cases.check_overflow(ops.paged_attention, dtype, kv_heads, window, part)


@pytest.mark.parametrize(
    ("op", "sizes"), [(ops.causal_conv, (70, 4, True)), (ops.gated_delta_rule, (2, 4, 16, 150))]
)
def test_a_recurrent_row_is_the_same_in_a_prompt_and_after_rejected_drafts(dtype, op, sizes):
    whole = getattr(op_cases, op.name)(dtype, *sizes)
    op(**whole)
    by_row = {"x", "qkv", "gate", "strength", "step", "out"} & whole.keys()
    done, resume = 0, -1
    for count, accepted in (4, 2), (1, 1), (4, 4), (3, 1), (2, 2), (4, 3), (4, 4):
        torch.set_num_threads(1 + count % 3)
        part = {name: whole[name][done : done + count].clone() for name in by_row}
        for rows in part.values():
            rows[accepted:] = torch.nan
        part["out"].zero_()
        batch = torch.tensor([0, count, resume, count], dtype=torch.int32).split([2, 1, 1])
        part |= zip(("query_start_loc", "resumes", "num_saved"), batch, strict=True)
        op(**whole | part | {"blocks": whole["blocks"][:1]})
        assert torch.equal(part["out"][:accepted], whole["out"][done : done + accepted])
        done, resume = done + accepted, accepted - 1


def test_a_sigmoid_does_not_depend_on_the_place_in_its_tensor(dtype):
    ledger.apply("cpu", process="worker", patches=(sigmoid.PATCH,))
    x = 4 * op_cases.randn(dtype, 3000)
    assert torch.equal(x.sigmoid(), torch.cat([part.sigmoid() for part in x.split(3)]))
    torch.testing.assert_close(x.sigmoid(), (0.5 + 0.5 * (x.double() / 2).tanh()).to(dtype))
