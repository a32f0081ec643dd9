"""Ranks that torchrun starts. Each has a scheduler of its own, and they must all plan alike."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.e2e import counting
from tests.e2e.engines import generate, greedy, require_devices, tiny_engine, tokens_of
from tests.kernels.builds import ROOT
from tests.serving import local_address

RANK = """
import json, os, sys
from vllm import LLM, SamplingParams

model, prompts, out = json.loads(sys.argv[1])
llm = LLM(
    model, skip_tokenizer_init=True, max_num_batched_tokens=64, max_num_seqs=6, seed=0,
    tensor_parallel_size=2, distributed_executor_backend="external_launcher",
    speculative_config={"method": "volley", "model": "mtp"}, disable_log_stats=False,
)
params = [
    SamplingParams(temperature=0, max_tokens=28, extra_args={"volley": "off" if i == 1 else "on"})
    for i in range(len(prompts))
]
results = llm.generate([{"prompt_token_ids": it} for it in prompts], params)
counters = [it for it in llm.get_metrics() if hasattr(it, "value")]
counts = {it.name: it.value for it in counters if "spec_decode" in it.name}
with open(f"{out}/{os.environ['RANK']}.json", "w") as file:
    json.dump([[it.outputs[0].token_ids for it in results], counts], file)
"""


@pytest.mark.timeout(300)
def test_two_ranks_under_torchrun_give_one_devices_text(tmp_path):
    require_devices({"tensor_parallel_size": 2})
    (model, _), (prompts, _) = counting.make("mtp", tmp_path), counting.prompts_and_answers()
    prompts[2] *= 12  # It takes more than a step to read.
    (script := tmp_path / "rank.py").write_text(RANK)
    _, (*_, port) = local_address()
    command = [Path(sys.executable).with_name("torchrun"), "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}", script]
    subprocess.run([*command, json.dumps([model, prompts, str(tmp_path)])], cwd=ROOT, check=True)
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1))
    with tiny_engine(model) as llm:
        assert first[0] == tokens_of(generate(llm, prompts, greedy(28)))
    assert first == second
    assert first[1]["vllm:spec_decode_num_accepted_tokens"] > 100
