import json
import shlex
import shutil
import subprocess
import time
from contextlib import closing
from pathlib import Path

from tests import respelled
from tests.commands import VOLLEY
from tests.e2e import counting, oracle
from tests.e2e.engines import (
    accepted_by_position,
    engine,
    generate,
    greedy,
    tiny_engine,
    tokens_of,
    volley,
)
from tests.models import TINY_VOCAB, add_tokenizer
from vllm_volley import conversations
from vllm_volley.adapt.answers import Update
from vllm_volley.adapt.job import Job
from vllm_volley.adapt.run import run


def tokens_a_step(target, spec):
    prompts, answers = counting.prompts_and_answers()
    spec = spec | {"speculator_options": {"adaptive": False, "copy_repeats": False}}
    with tiny_engine(target, speculative_config=spec) as llm:
        assert tokens_of(generate(llm, prompts, greedy(28))) == answers
        return 1 + sum(accepted_by_position(llm))


def test_a_killed_run_resumes_and_its_drafter_is_accepted_more_often(tmp_path):
    model, data, out = str(tmp_path / "model"), tmp_path / "prompts.txt", tmp_path / "out"
    counting.speaker().save_pretrained(model)
    add_tokenizer(model)
    texts = [text[: 3 + i % 12] for i, text in enumerate(counting.texts(120).tolist())]
    data.write_text("".join(" ".join(f"w{token}" for token in text) + "\n" for text in texts))
    command = [VOLLEY, "adapt", model, "--target", model, "--data", data, "--out", out]
    command += ["--max-tokens", "32"]

    # A short budget saves often.
    with subprocess.Popen([*command, "--minutes", "1", "--dtype", "float32"]) as first:
        while not (out / "unfinished/training.pt").exists():
            assert first.poll() is None
            time.sleep(0.02)
        first.kill()
    assert not (out / "config.json").exists()
    second = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "Resuming after" in second.stdout
    assert "Training: 100%" in second.stderr
    assert "Collecting" not in second.stderr
    assert not (out / "unfinished").exists()

    spec = json.loads(shlex.split(second.stdout.splitlines()[-1])[-1])
    unadapted = Path(shutil.copytree(model, tmp_path / "unadapted"))
    shutil.copy(out / "config.json", unadapted)
    before, after = (tokens_a_step(model, spec | {"model": str(m)}) for m in (unadapted, out))
    assert after > before + 1
    (reported,) = (line for line in second.stdout.splitlines() if line.startswith("After"))
    assert abs(float(reported.split()[-1]) - after) < 0.75

    assert oracle.load(str(out)).config.pard_token == TINY_VOCAB - 4
    # transformers reads it too. The second draft is the first that comes from a mask.
    pairs = zip(*counting.prompts_and_answers(), strict=True)
    are_right = [oracle.pard_drafts(str(out), prompt, 2) == answer[:2] for prompt, answer in pairs]
    assert sum(are_right) > len(are_right) / 2
    third = subprocess.run(command, capture_output=True, text=True)
    assert third.returncode == 1
    assert "already holds a finished model" in third.stderr


def test_any_model_becomes_a_parallel_drafter_that_drafts_tokens_it_lacked(tmp_path):
    target, draft, out = (str(tmp_path / it) for it in ("target", "draft", "out"))
    for folder in target, draft:
        counting.speaker().save_pretrained(folder)
    # To the target, every third of the tokens that it counts is two letters.
    texts = [it * 2 if i in range(10, 23, 3) else it for i, it in enumerate(respelled.TEXTS)]
    respelled.add_tokenizer(target, texts=texts)
    respelled.add_tokenizer(draft, respelled.SENTENCEPIECE)
    job = Job(draft, target, tmp_path / "data", Path(out), 9, 4, 32)
    job.data.write_text("".join(f"{a}{b}\n" for a in "IJKLMNOPQR" for b in "IJKLMNOPQR"))

    def count(requests):
        each = zip(requests, counting.texts(len(requests), 32).tolist(), strict=True)
        yield from ([], [Update(it.number, answer, True) for it, answer in each])

    run(job, conversations.load(job.data), lambda requests: closing(count(requests)))
    prompts, answers = counting.prompts_and_answers()
    with engine(target, speculative_config=volley(out)) as llm:
        assert tokens_of(generate(llm, prompts, greedy(28))) == answers
        # Without those tokens, no draft could be right for three in a row.
        assert accepted_by_position(llm)[2] > 0.3
