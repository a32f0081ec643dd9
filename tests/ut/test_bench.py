import pytest

from vllm_volley import cli
from vllm_volley.bench import measure, report

SPEC = {"method": "volley", "model": "small"}


def load(concurrency, gain):
    speeds = {"tokens_per_second": 10, "first_token_seconds": 0.5, "tokens_per_step": 1}
    return {
        "concurrency": concurrency,
        "off": speeds,
        "on": speeds | {"tokens_per_second": 10 * gain},
        "gain": gain,
        "same_text": 1,
        "acceptance": [0.5, None],
        "step_split": {"target": 0.8, "draft": 0.2},
    }


@pytest.mark.parametrize(
    ("gain", "advice"),
    [
        (2, "pays at concurrency 1. Serve with:\n  vllm serve large --spec"),
        (1.02, "Do not speculate"),
    ],
)
def test_the_advice_follows_the_measured_gain(gain, advice):
    loads = [load(1, gain), load(16, 0.99)]
    text = report.table(
        {"target": "large", "loads": loads, "recommended": report.recommend(SPEC, loads)}
    )
    assert advice in text
    assert text.splitlines()[1].count("#") == round(report.BAR / gain)


def test_every_prompt_runs_in_full_batches():
    assert list(measure.batches([1, 2, 3], 2)) == [[1, 2], [3, 1]]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--json", "absent/report.json"], "Cannot write"),
        (["--plot", "plot.txt"], ".png, .svg or .pdf"),
        (["--prompts", "absent.txt"], "Cannot read"),
    ],
)
def test_a_bad_file_is_refused_before_the_run(flags, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert cli.main(["bench", "model", *flags]) == 1
    assert message in capsys.readouterr().err
