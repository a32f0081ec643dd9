import random

import pytest
import torch

from tests.e2e import oracle
from tests.models import add_tokenizer, make_tiny
from vllm_volley import cli
from vllm_volley.adapt import checkpoint, examples
from vllm_volley.adapt.examples import Example
from vllm_volley.adapt.job import Job
from vllm_volley.adapt.rows import lay_out
from vllm_volley.adapt.student import Student

MASK = 39


def test_each_training_row_is_the_row_that_the_merged_drafter_computes(tmp_path):
    student, rng = Student(add_tokenizer(make_tiny(tmp_path / "base")), MASK, 4), random.Random(0)
    with torch.no_grad():
        for weight in student.learned().values():
            weight += 0.05 * torch.randn_like(weight)
    checkpoint.save_delta(student, tmp_path / "delta")
    checkpoint.merge(tmp_path / "delta", tmp_path / "merged")
    example = Example(rng.choices(range(MASK), k=5), rng.choices(range(MASK), k=12))
    text, merged = example.prompt + example.answer, oracle.load(str(tmp_path / "merged"))

    logits, rows = student._logits(example, rng)
    assert set(rows.depths.tolist()) == {0, 1, 2, 3}
    for actual, (_, position, depth, label) in zip(logits, zip(*rows, strict=True), strict=True):
        inputs = text[: position - depth + 1] + [MASK] * depth
        expected = merged(torch.tensor([inputs])).logits[0, -1]
        torch.testing.assert_close(actual, expected, atol=0.02, rtol=0)
        assert label == text[position + 1]


def test_deeper_rows_are_kept_in_pards_shares():
    rows = lay_out(Example([1], [2] * 1001), 7, MASK, random.Random(0))
    shares = [1, 0.7, 0.49, 0.343, 0.24, 0.2, 0.2]
    assert (rows.depths.bincount() / 1000).tolist() == pytest.approx(shares, abs=0.007)


def test_a_held_out_prompt_is_never_trained_on():
    collected = [Example([number % 20], [number] * 3) for number in range(40)]
    training, held_out = examples.hold_out(collected, [Example([99], [1, 2, 3])])
    assert len(held_out) == 4
    assert all(example in collected for example in held_out)
    assert not {it.prompt[0] for it in training} & {it.prompt[0] for it in held_out}
    with pytest.raises(ValueError, match="too few answers"):
        examples.hold_out(collected[:1], [])


def test_a_folder_serves_one_job_and_one_run_at_a_time(tmp_path):
    (data := tmp_path / "data").write_text("Hello")
    job = Job("small", "large", data, tmp_path / "out", 1, 4, 9)
    with job.claimed(), pytest.raises(ValueError, match="Another volley adapt"), job.claimed():
        pass
    with Job("small", "large", data, job.out, 2, 4, 9).claimed():  # The budget may change.
        data.write_text("Goodbye")
    with pytest.raises(ValueError, match="unfinished run whose --data"), job.claimed():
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
