"""What the sources expect, and how much of it the planner takes."""

import random
from array import array
from types import SimpleNamespace
from unittest import mock

import pytest

from vllm_volley.spec_decode.scheduling.planning.draft_kv import DraftKV
from vllm_volley.spec_decode.scheduling.planning.planner import Planner
from vllm_volley.spec_decode.scheduling.planning.values import Offer, Setup
from vllm_volley.spec_decode.scheduling.sources import prediction
from vllm_volley.spec_decode.scheduling.sources.answers import SCOPE_TOKENS, Answers
from vllm_volley.spec_decode.scheduling.sources.base import Rates
from vllm_volley.spec_decode.scheduling.sources.passage import Passage
from vllm_volley.spec_decode.scheduling.sources.text import END, UNINDEXED, Text
from vllm_volley.spec_decode.values import DraftWork, TargetWork


def passage(text):
    return Passage(Rates(Passage.FIRST_RATES), text)


def words(count, seed=0):
    return random.Random(seed).choices(range(5000), k=count)


@pytest.mark.parametrize("size", [5000, 200_000])
def test_a_repeat_is_found_anywhere_by_comparing_a_few_places(size):
    rng, text = random.Random(size), Text(words(size))
    num_found = 0
    with mock.patch.object(text, "num_matching", wraps=text.num_matching) as compare:
        for start in rng.choices(range(size - 20), k=50):
            source = passage(text)
            text.tokens.extend([6000 + start, *text.tokens[start : start + 10]])
            source.guess(text.tokens, 11, 4)
            num_found += source.tokens == text.tokens[start + 10 : start + 14].tolist()
    # An entry of the index may be displaced, and an earlier copy of the run may be followed.
    assert num_found >= 45
    assert compare.call_count < 50 * UNINDEXED / 2


def test_a_passage_that_runs_into_its_own_end_starts_over():
    text = Text([9, 1, 2, 3, 1, 2, 3, 1, 2])
    (source := passage(text)).guess(text.tokens, 1, 6)
    assert source.tokens == [3, 1, 2, 3, 1, 2]


def test_a_source_learns_how_often_it_is_right_for_its_request_and_for_later_ones():
    pooled, predicted = Rates(Passage.FIRST_RATES), words(400)

    def last_rate(answer):
        source, text = Passage(pooled, Text(predicted)).from_the_start(), array("i")
        for token in answer:
            text.append(token)
            rates = source.guess(text, 1, 4)
        return rates[0]

    edited = [token if place % 10 else 0 for place, token in enumerate(predicted, 1)]
    assert last_rate(predicted[:300]) > 0.99
    first = last_rate(predicted[:9])
    assert last_rate(edited[:299]) < 0.7
    assert last_rate(predicted[:9]) < first - 0.1


@pytest.mark.parametrize(
    ("answer", "count"),
    [
        (range(20), 20),
        ([77, 78, *range(20), *range(20)], 20),
        ([*range(8), 77, *range(9, 20)], 19),
        ([*range(12, 20), *range(5)], 13),
        (range(19, -1, -1), 0),
    ],
)
def test_the_reply_counts_the_predicted_tokens_that_appear(answer, count):
    appearances = prediction.Appearances(range(20))
    appearances.add(answer)
    assert appearances.count() == count


def test_answers_stay_within_their_limit_and_the_least_recent_scope_goes_first():
    def request(salt, tokens=(), adapter=None):
        own = {"output_token_ids": tokens, "num_output_tokens": len(tokens)}
        return SimpleNamespace(cache_salt=salt, lora_request=adapter, sampling_params=None, **own)

    answers = Answers(False, 3 * (SCOPE_TOKENS + 50))
    for salt in "a", "b", "c", "a", "d", None:
        answers.add(request(salt, [1] * 20))
    assert [it for it in (*"abcd", None) if answers.seen_by(request(it))] == list("acd")
    assert not answers.seen_by(request("a", adapter=SimpleNamespace(lora_name="other")))
    answers.add(request("a", range(1000)))
    assert answers.seen_by(request("a")).tokens[-2:].tolist() == [999, END]
    assert answers.size == sum(len(it.tokens) + SCOPE_TOKENS for it in answers.texts.values()) < 342


def planner_for(free_tokens):
    """Its device verifies so many tokens in the time of one."""
    planner = Planner(Setup(range(6)), DraftKV([], None))
    for count in [1, 2, 4, 8, 16, 32, 64] * 30:
        seconds = 1 + max(count / free_tokens - 1, 0)
        planner.chooser.costs.observe(TargetWork(1, 50, count, count - 1), DraftWork(), seconds)
    return planner


@pytest.mark.parametrize(
    ("free_tokens", "rate", "num_drafts", "counts"),
    [
        (64, 0.99, 3, [32]),
        (4, 0.9, 0, [3, 4]),
        (1, 0.6, 0, [0]),
        # It displaces a model's drafts only if it is sure.
        (64, 0.6, 3, [0]),
        (64, 0.6, 0, range(3, 33)),
    ],
)
def test_an_offer_runs_as_far_as_the_device_repays(free_tokens, rate, num_drafts, counts):
    offers = {"a": Offer([rate] * 40, 32)}
    taken = planner_for(free_tokens).take_offers(offers, {"a": num_drafts}, 50)
    assert taken.get("a", [0])[0] in counts


def test_the_cheapest_verification_goes_to_the_surest_offer_which_spares_the_drafter():
    offers = {"sure": Offer([0.999] * 40, 12), "ends": Offer([0.999] * 3, 12)}
    offers["unsure"] = Offer([0.5] * 40, 12)
    taken = planner_for(16).take_offers(offers, dict.fromkeys(offers, 0), 50)
    assert taken.keys() == {"sure", "ends"}
    assert (taken["sure"][1], taken["ends"][1]) == (pytest.approx(0.01, abs=0.01), 1)
