import pytest
import torch
from torch import nn

from tests.ut import op_cases
from vllm_volley.backends.cpu import draft_heads
from vllm_volley.backends.cpu.linear import PackedLinearMethod
from vllm_volley.backends.cpu.products import Product

TOKENS, WIDTH = 9001, 72


def exact_head(dtype=torch.float32, weight_format="original"):
    torch.manual_seed(0)
    return Product(op_cases.packed(dtype, TOKENS, WIDTH, weight_format), TOKENS)


@pytest.mark.parametrize("weight_format", ["original", "int8"])
@pytest.mark.parametrize("dtype", op_cases.FLOATS)
def test_likely_tokens_get_the_heads_own_logits_in_any_batch(dtype, weight_format, instruction_set):
    exact = exact_head(dtype, weight_format)
    x, bias = op_cases.randn(dtype, 9, WIDTH), op_cases.randn(dtype, TOKENS)
    head, expected = draft_heads.RoughFirst(exact, WIDTH), exact(x, bias, in_float32=True)
    actual = head(x, bias)
    assert all(map(torch.equal, actual.topk(3), expected.topk(3)))
    assert (actual != expected).float().mean() > 0.8
    assert (actual - expected).abs().mean() < 0.15 * expected.std()
    assert actual.equal(torch.cat([head(row, bias) for row in x.split(1)]))


def test_a_target_keeps_its_own_logits_whatever_it_shares_with_its_drafter():
    def holding(**layers):
        return nn.ModuleDict(layers)

    head, exact = nn.Module(), exact_head()
    head.quant_method, head.embedding_dim = PackedLinearMethod(exact, gives_logits=True), WIDTH
    target = holding(shared=holding(head=head))
    drafter = holding(shared=target.shared, head=head, again=holding(head=head))
    draft_heads.score_roughly_first(drafter, target)
    assert target.shared.head.quant_method.product is exact
    assert isinstance(drafter.head.quant_method.product, draft_heads.RoughFirst)
    assert drafter.again.head is drafter.head
