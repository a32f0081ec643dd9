"""`vllm serve` over several workers and machines: its answers, and its end when a worker dies."""

import contextlib
import os
import time

import httpx
import openai
import psutil
import pytest

from tests.e2e import oracle
from tests.e2e.engines import cpu_only, defaults, require_devices, tiny_prompts
from tests.e2e.multicard.network import two_machines
from tests.e2e.server import launched
from tests.models import DEEPSEEK, add_tokenizer, make_tiny
from tests.serving import local_address, metric, wait_for

pytestmark = pytest.mark.timeout(420)

PROMPTS = tiny_prompts([17, 70])
FLAGS = "--dtype", "float32", "--max-num-batched-tokens", "64"
LONG = {"max_position_embeddings": 8192}


def complete(url, model, prompt, count, **settings):
    direct = httpx.Client(trust_env=False)
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="-", max_retries=0, http_client=direct)
    return client.completions.create(
        model=model,
        prompt=prompt,
        max_tokens=count,
        temperature=0,
        extra_body={"return_token_ids": True},
        **settings,
    )


def check_answers(url, model):
    actual = [choice.token_ids for choice in complete(url, model, PROMPTS, 12).choices]
    assert actual == [oracle.greedy_tokens(model, prompt, 12) for prompt in PROMPTS]


def members(server):
    """Its living processes, orphans included."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if os.getsid(process.pid) == server.pid and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def workers(server):
    return [process for process in members(server) if "Worker" in "".join(process.cmdline()[:1])]


def check_end_after_a_kill(url, model, victim, *servers):
    streams = [complete(url, model, prompt, 8000, stream=True) for prompt in PROMPTS]
    for stream in streams:
        next(stream)
    victim.kill()
    deadline = time.monotonic() + 30
    for stream in streams:
        with pytest.raises(openai.APIError):
            list(stream)
    while left := [it for server in servers for it in members(server)]:
        assert time.monotonic() < deadline, [process.cmdline()[:1] for process in left]
        time.sleep(0.2)
    assert [server.wait(5) not in (0, None) for server in servers] == [True] * len(servers)


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    return add_tokenizer(make_tiny(tmp_path_factory.mktemp("experts"), **DEEPSEEK | LONG))


@pytest.fixture(scope="module")
def drafter(tmp_path_factory):
    return defaults(make_tiny(tmp_path_factory.mktemp("drafter"), noise=0.005, **LONG))


def test_a_killed_worker_fails_open_requests_and_ends_every_rank(experts, drafter):
    require_devices({"data_parallel_size": 2})
    url, address = local_address()
    layout = "-dp", "2", "--enable-expert-parallel", "--distributed-executor-backend", "mp"
    with launched(experts, drafter, *FLAGS, *layout, *address, "--api-server-count=1") as server:
        wait_for(url, server)
        check_answers(url, experts)
        check_end_after_a_kill(url, experts, workers(server)[-1], server)


@cpu_only
def test_two_machines_give_the_answers_of_one_and_end_together(drafter, tmp_path):
    """These are the commands in docs/serving/parallelism.md."""
    target = add_tokenizer(make_tiny(tmp_path, **LONG))
    with two_machines() as machines, contextlib.ExitStack() as stack:
        head, servers = machines[0], []
        for rank, machine in enumerate(machines):
            flags = f"-tp 2 --nnodes 2 --node-rank {rank} --master-addr {head.address}".split()
            flags += ["--headless"] if rank else []
            own = {"VLLM_HOST_IP": machine.address, "GLOO_SOCKET_IFNAME": machine.interface}
            starting = launched(target, drafter, *FLAGS, *flags, prefix=machine.prefix, **own)
            servers.append(stack.enter_context(starting))
        url, inside = f"http://{head.address}:8000", stack.enter_context(head.client())

        inside(wait_for, url, *servers)
        inside(check_answers, url, target)
        assert inside(metric, url, "spec_decode_num_accepted_tokens_total") > 0
        inside(check_end_after_a_kill, url, target, *workers(servers[1]), *servers)
