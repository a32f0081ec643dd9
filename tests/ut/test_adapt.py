import itertools
import json
import random
import shutil
import signal
from contextlib import closing
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests import respelled
from tests.commands import STORED, files_limited_to
from tests.e2e import oracle
from tests.models import add_tokenizer, make_tiny
from vllm_volley import cli, conversations
from vllm_volley.adapt import answers, checkpoint, examples, training
from vllm_volley.adapt.examples import Example
from vllm_volley.adapt.job import Job
from vllm_volley.adapt.rows import lay_out
from vllm_volley.adapt.student import Student, loss
from vllm_volley.adapt.translation import AddedRow
from vllm_volley.cli import adapt as command
from vllm_volley.cli import engine

MASK = 39


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("mask", [MASK, None])
def test_each_training_row_is_the_row_that_the_merged_drafter_computes(mask, is_tied, tmp_path):
    base, rng = make_tiny(tmp_path / "base", tie_word_embeddings=is_tied), random.Random(0)
    student = Student(add_tokenizer(base), mask, 4, [AddedRow(b"a", (1, 2)), AddedRow(b"b", (3,))])
    with torch.no_grad():
        for weight in student.learned().values():
            weight += 0.05 * torch.randn_like(weight)
    checkpoint.save_delta(student, tmp_path / "delta")
    checkpoint.merge(tmp_path / "delta", tmp_path / "merged")
    merged, tokens = oracle.load(str(tmp_path / "merged")), [*range(MASK), *[40, 41] * 5]
    assert merged.config.volley_added_tokens == ["61", "62"]
    batch = [Example(*(rng.choices(tokens, k=k) for k in it)) for it in ((5, 12), (9, 4))]

    # As on an accelerator, they share a pass.
    laid = [(lay_out(it, 4 if mask else 1, MASK, rng), len(it.prompt) - 1) for it in batch]
    results = student.run(laid)
    assert set(results[0][1].depths.tolist()) == ({0, 1, 2, 3} if mask else {0})
    for (prompt, answer, _), (logits, rows) in zip(batch, results, strict=True):
        for actual, _, position, depth, label in zip(logits, *rows, strict=True):
            inputs = (prompt + answer)[: position - depth + 1] + [MASK] * depth
            expected = merged(torch.tensor([inputs])).logits[0, -1]
            torch.testing.assert_close(actual, expected, atol=0.02, rtol=0)
            assert label == (prompt + answer)[position + 1]
    sum(loss(*it) for it in results).backward()
    assert all(weight.grad.any() for weight in student.learned().values())


def test_deeper_rows_are_kept_in_pards_shares():
    rows = lay_out(Example([1], [2] * 1001), 7, MASK, random.Random(0))
    shares = [1, 0.7, 0.49, 0.343, 0.24, 0.2, 0.2]
    assert (rows.depths.bincount() / 1000).tolist() == pytest.approx(shares, abs=0.007)


def test_a_held_out_prompt_is_never_trained_on():
    collected = [Example([number % 20], [number] * 3) for number in range(40)]
    trained, held_out = examples.hold_out(collected, [Example([99], [1, 2, 3])])
    assert len(held_out) == 4
    assert all(example in collected for example in held_out)
    assert not {it.prompt[0] for it in trained} & {it.prompt[0] for it in held_out}
    with pytest.raises(ValueError, match="too few answers"):
        examples.hold_out(collected[:1], [])


def test_an_epoch_is_shuffled_once_and_a_resumed_run_finds_its_place():
    class Counted(list):
        copies = 0

        def __iter__(self):  # A shuffle starts by copying the list.
            self.copies += 1
            return super().__iter__()

    items = Counted(range(50))
    order = list(itertools.islice(training.shuffled(items, 0), 150))
    assert items.copies == 3
    assert order == [it for epoch in range(3) for it in random.Random(epoch).sample(items, 50)]
    assert list(itertools.islice(training.shuffled(items, 70), 80)) == order[70:]


def test_a_folder_serves_one_job_and_one_run_at_a_time(tmp_path):
    (file := tmp_path / "data").write_text("Hello")
    job, data = Job("small", "large", file, tmp_path / "out", 1, 4, 9), conversations.load(file)
    with job.claimed(data), pytest.raises(ValueError, match="Another volley"), job.claimed(data):
        pass
    job.answers_file.write_text("[0, [1], 1]")
    with job._replace(minutes=2).claimed(data):
        pass
    revised = job._replace(target_settings={"revision": "v2"})
    with pytest.raises(ValueError, match="whose --revision was not given"), revised.claimed(data):
        pass
    job.training_file.write_text("begun")
    with pytest.raises(ValueError, match="whose DRAFT"), job._replace(draft="other").claimed(data):
        pass
    file.write_text("Goodbye")
    with pytest.raises(ValueError, match="unfinished run whose --data"), job.claimed(data):
        pass


@pytest.mark.parametrize(
    ("present", "data", "message"),
    [
        ("config.json", "Hello", "already holds a finished model"),
        ("notes.txt", "Hello", "not an empty folder"),
        (None, '{"prompt": "a"}\n{', "line 2"),
        (None, "\n", "holds no prompts"),
        (None, None, "Cannot read"),
    ],
)
def test_the_command_refuses_before_it_writes(present, data, message, tmp_path, capsys):
    out, file = tmp_path / "out", tmp_path / "data"
    if present:
        out.mkdir()
        (out / present).write_text("mine")
    if data:
        file.write_text(data)
    assert cli.main(["adapt", "a", "--target", "b", "--data", str(file), "--out", str(out)]) == 1
    assert message in capsys.readouterr().err
    assert [path.read_text() for path in out.glob("*")] == (["mine"] if present else [])


SMALLEST = {"hidden_size": 8, "intermediate_size": 8, "head_dim": 8} | dict.fromkeys(
    ("num_hidden_layers", "num_attention_heads", "num_key_value_heads"), 1
)


class Adapt:
    """Runs the command in this process. The target's engine is made up, and counts up from 1."""

    def __init__(self, capsys):
        self.capsys, self.requests, self.stop_at_step = capsys, [], None

    def __call__(self, draft="model", *flags, data="prompts.txt"):
        arguments = ["--target", "model", "--data", data, "--out", "out", "--max-tokens", "8"]
        self.capsys.readouterr()
        status = cli.main(["adapt", draft, *arguments, *flags])
        self.out, self.err = self.capsys.readouterr()
        return status

    def generate(self, requests):
        self.requests += requests
        yield []
        for step in range(1, 9):
            if step == self.stop_at_step:
                signal.raise_signal(signal.SIGTERM)
            yield [
                answers.Update(number, [8 - max_tokens + step], step == max_tokens)
                for number, _, max_tokens in requests
                if step <= max_tokens
            ]


def write_prompts(count):
    prompts = [f"w{i % 36} w{i * 7 % 36}" + " w1" * (i // 36) for i in range(1, count + 1)]
    Path("prompts.txt").write_text("\n".join(prompts) + "\n")


@pytest.fixture
def adapt(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    add_tokenizer(make_tiny("model", **SMALLEST))
    write_prompts(20)
    adapt = Adapt(capsys)
    monkeypatch.setattr(engine, "running", lambda _, job, asked: closing(adapt.generate(asked)))
    monkeypatch.setattr(training, "MAX_EPOCHS", 1)
    return adapt


def without_a_matrix(data, file):
    save_file({k: v for k, v in load_file(file).items() if "q_proj" not in k}, "fewer")
    return Path("fewer").read_bytes()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data, _: data[:-9], "weights file broken/model.safetensors is cut short"),
        (lambda *_: b"", "weights file broken/model.safetensors is empty"),
        (
            lambda *_: b"version https://git-lfs.github.com/spec/v1\n",
            "Run `git lfs pull` in broken",
        ),
        (without_a_matrix, "1 weights are missing or of the wrong shape"),
    ],
)
def test_a_damaged_drafter_is_refused_first_and_another_is_then_taken(damage, message, adapt):
    file = Path(shutil.copytree("model", "broken"), "model.safetensors")
    file.write_bytes(damage(file.read_bytes(), file))
    assert adapt("broken") == 1
    (line,) = adapt.err.splitlines()
    assert "drafter" in line
    assert message in line
    assert not adapt.requests
    assert adapt("model") == 0


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "mamba"}, "does not follow the attention mask"),
        ({"model_type": "lfm2", "full_attn_idxs": [1]}, "does not follow the attention mask"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 4}}, "is quantized"),
    ],
)
def test_a_drafter_that_cannot_be_trained_is_refused_first(config, message, adapt):
    assert adapt(add_tokenizer(make_tiny("other", **config))) == 1
    assert message in adapt.err
    assert not adapt.requests


def test_a_drafter_that_lacks_a_shard_is_refused(adapt):
    index = {"weight_map": {"a": "model.safetensors", "b": "second.safetensors"}}
    folder = Path(shutil.copytree("model", "broken"))
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert adapt("broken") == 1
    assert "broken/second.safetensors is missing" in adapt.err


def test_a_signal_keeps_the_answers_in_progress_even_for_another_drafter(adapt):
    adapt.stop_at_step = 6
    assert adapt() == 128 + signal.SIGTERM
    assert adapt.err.endswith("volley adapt: stopped by SIGTERM. The same command resumes.\n")
    first, adapt.requests, adapt.stop_at_step = adapt.requests, [], None
    assert adapt(shutil.copytree("model", "other")) == 0
    assert adapt.requests == [(n, [*tokens, 1, 2, 3, 4, 5], 3) for n, tokens, _ in first]
    assert "of 16 tokens in all" in adapt.out


def test_a_signal_within_an_update_keeps_all_the_training(adapt, monkeypatch):
    step, count = torch.optim.AdamW.step, itertools.count(1)

    def interrupted(optimizer):
        if next(count) == 3:
            signal.raise_signal(signal.SIGTERM)
        step(optimizer)

    monkeypatch.setattr(torch.optim.AdamW, "step", interrupted)
    assert adapt() == 128 + signal.SIGTERM
    assert adapt() == 0
    assert "Resuming after 6 examples" in adapt.out
    assert len(adapt.requests) == 20


@pytest.mark.parametrize(
    ("size", "num_asked_again", "is_trained"),
    [(50, [20], False), (600, range(1, 15), False), (5000, [0], False), (5000, [0], True)],
    ids=["job.json", "answers", "training state", "checkpoint"],
)
def test_a_full_disk_gives_one_line_and_a_run_that_resumes(
    size, num_asked_again, is_trained, adapt, monkeypatch
):
    if is_trained:
        with monkeypatch.context() as patch:
            patch.setattr(checkpoint, "save_delta", lambda *_: signal.raise_signal(signal.SIGTERM))
            adapt()
    with files_limited_to(size):
        assert adapt() == 1
    assert adapt.err.endswith("out: File too large. Make room, and the same command resumes.\n")
    adapt.requests.clear()
    assert adapt() == 0
    assert len(adapt.requests) in num_asked_again
    assert ("Resuming after 18 examples" in adapt.out) == is_trained
    assert oracle.load("out").config.pard_token == 36


def test_a_disk_without_room_for_the_checkpoint_is_refused_first(adapt, monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert adapt() == 1
    assert "Make room, or choose another --out" in adapt.err
    assert not adapt.requests


@pytest.mark.parametrize(("num_prompts", "num_held_out"), [(24, 2), (170, 16)])
def test_acceptance_comes_with_its_count_and_a_caution_if_few(num_prompts, num_held_out, adapt):
    write_prompts(num_prompts)
    assert adapt() == 0
    assert f"on {num_held_out} held-out answers, of {8 * num_held_out} tokens" in adapt.out
    assert ("too few answers to rely on" in adapt.out) == (num_held_out < 16)


def test_a_sequential_drafter_is_kept_only_if_its_acceptance_rose(adapt, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(training, "LEARNING_RATE", 0)
        assert adapt("model", "--sequential") == 1
    assert "Acceptance did not rise" in adapt.err
    assert not Path("out/config.json").exists()
    monkeypatch.setattr(training, "LEARNING_RATE", 0.3)
    monkeypatch.setattr(training, "MAX_SEQUENTIAL_EPOCHS", 8)
    assert adapt("model", "--sequential") == 0
    assert len(adapt.requests) == 20
    assert "pard_token" not in Path("out/config.json").read_text()


@pytest.mark.parametrize(("flags", "added"), [([], [b"AB", b"CDE"]), (["--sequential"], [])])
def test_across_tokenizers_a_parallel_drafter_gets_the_tokens_in_use(
    flags, added, adapt, monkeypatch
):
    respelled.add_tokenizer("model", texts=[b"\n", *respelled.LONGER[-4:-2], *respelled.TEXTS[3:]])
    drafter = respelled.add_tokenizer(make_tiny("other"), respelled.SENTENCEPIECE)
    Path("prompts.txt").write_text("".join(f"{a}{b}\n" for a in "IJKLM" for b in "NOPQ"))
    monkeypatch.setattr(training, "LEARNING_RATE", 0.1)
    assert adapt(drafter, *flags) == 0
    config = json.loads(Path("out/config.json").read_text())
    assert config.get("volley_added_tokens", []) == [it.hex() for it in added]
    assert config["vocab_size"] == 40 + len(added)


def test_a_run_that_the_first_release_left_resumes(adapt, monkeypatch):
    monkeypatch.setattr(training, "MAX_EPOCHS", 4)
    shutil.copytree(STORED / "unfinished", "out/unfinished")
    assert adapt() == 0
    assert "18 answers to train on, and 2 held out.\nResuming after 58 examples" in adapt.out
    assert "Training: 100%, 72 examples" in adapt.err
    assert not adapt.requests


def test_answers_to_prompts_that_the_first_release_misread_are_collected_again(adapt):
    shutil.copytree(STORED / "unfinished", "out/unfinished")
    Path("prompts.txt").rename("prompts.csv")  # It took every line of a table for a prompt.
    assert adapt(data="prompts.csv") == 0
    assert "An earlier Volley misread prompts.csv" in adapt.out
    assert len(adapt.requests) == 20


def test_flags_reach_the_targets_engine_and_its_tokenizer(tmp_path, monkeypatch):
    flags = ["-tp", "2", "--dtype", "float32", "--revision", "v2", "--kv-cache-memory-bytes", "8M"]
    target = add_tokenizer(make_tiny(tmp_path))
    args = cli.parse(["adapt", "a", "--target", target, "--data", "b", "--out", "c", *flags])
    job = Job("a", target, args.data, args.out, 1, 4, 8, engine.flags_of(args))
    assert list(command.read_flags(job.engine_flags)) == [{"revision": "v2"}]
    monkeypatch.setattr(answers, "generate", lambda target, arguments, requests: [arguments])
    assert next(command.answer(job, [answers.Request(0, [1, 2], 8)])) == {
        "max_model_len": 10,
        "tensor_parallel_size": 2,
        "dtype": "float32",
        "revision": "v2",
        "kv_cache_memory_bytes": 8 << 20,
    }
