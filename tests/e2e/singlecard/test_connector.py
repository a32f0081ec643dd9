"""Prefill in one engine and decoding in another, through a folder."""

import pytest

from tests import adapters
from tests.e2e import drafting, oracle, unchanged
from tests.e2e.engines import cpu_only, generate, greedy, tiny_engine, tiny_prompts, volley
from tests.models import make_tiny

pytestmark = cpu_only
# The longest is chunked.
TEXTS = tiny_prompts([40, 17, 90, 33])
CACHED = [32, 16, 80, 32]


def through(folder, role, name="FolderConnector", **settings):
    extra = {"shared_storage_path": str(folder), **settings}
    transfer = {"kv_connector": name, "kv_role": role, "kv_connector_extra_config": extra}
    return {"kv_transfer_config": transfer}


def cached(results):
    return [it.num_cached_tokens for it in results]


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return make_tiny(tmp_path_factory.mktemp("target"))


@pytest.mark.parametrize(("kind", "ranks"), [("sequential", 2), ("p-eagle", 1)])
def test_one_engine_decodes_and_drafts_from_anothers_blocks(kind, ranks, target, tmp_path):
    drafter, folder = drafting.KINDS[kind](tmp_path / "drafter", target), tmp_path / "blocks"
    settings = {"speculative_config": volley(drafter.path, draft_weights="original")}
    settings |= unchanged.TIGHT | {"tensor_parallel_size": ranks}
    with tiny_engine(target, **settings, **through(folder, "kv_producer")) as llm:
        assert not any(cached(generate(llm, TEXTS, greedy(1))))
    with tiny_engine(target, **settings, **through(folder, "kv_consumer")) as llm:
        results, steps = drafting.watch(llm, TEXTS[2:3], greedy(8))
        assert cached(results) == CACHED[2:3]
        assert not drafting.wrong_drafts(drafter, steps)
        results = unchanged.check(llm, unchanged.as_prompts(TEXTS))
    assert oracle.score_errors(target, results).max() < 0.001


def test_blocks_are_kept_apart_checked_and_limited(target, tmp_path):
    (request, merged), folder = adapters.make(target, tmp_path, 1), tmp_path / "blocks"
    # A block takes 18,432 bytes.
    settings = through(folder, "kv_both", "ExampleConnector", max_bytes=16 * 18432)
    with tiny_engine(target, enable_lora=True, enable_prefix_caching=False, **settings) as llm:

        def run(texts, reference=target, adapter=None, **more):
            prompts = [it | more for it in unchanged.as_prompts(texts)]
            results = llm.generate(prompts, greedy(4, logprobs=5), lora_request=adapter)
            assert oracle.score_errors(reference, results).max() < 0.001
            return cached(results)

        assert (run(TEXTS), run(TEXTS)) == ([0] * 4, CACHED)
        assert run(TEXTS[:1], merged, request) == run(TEXTS[:1], cache_salt="mine") == [0]
        for number, file in enumerate(folder.glob("*/*")):
            data = file.read_bytes()
            file.write_bytes(data[:99] if number % 2 else b"x" * 99 + data[99:])
        run(TEXTS)
        assert run(TEXTS) == CACHED
        run(tiny_prompts([200], 1))
        assert len(list(folder.glob("*/*"))) == 16
