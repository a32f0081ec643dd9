import json
import math
import random
import re
from pathlib import Path

import numpy as np
import pytest
from vllm.platforms import current_platform

from tests.commands import files_limited_to
from tests.models import add_tokenizer, make_tiny
from vllm_volley import cli, conversations
from vllm_volley.bench import measure, outputs, report, run, verdict
from vllm_volley.bench.verdict import Round, Work
from vllm_volley.cli import bench as command
from vllm_volley.spec_decode.traits import DeviceTraits

SPEC = {"method": "volley", "model": "small"}
HEADER = {"target": "large", "engine_flags": ["--dtype", "half"]}


class MadeUpEngine:
    """Gives 60 tokens a request. Off, it takes 60 steps and a second. On, it takes as told."""

    def __init__(self, gains, steps, drafts):
        self.gains, self.steps, self.drafts = iter(gains), steps, drafts
        self.calls = []

    def run(self, prompts, max_tokens, switch):
        self.calls.append(switch)
        seconds, steps = (1 / next(self.gains), self.steps) if switch == "on" else (1, 60)
        return [measure.Reply([0] * 60, 0.1, seconds, steps) for _ in prompts]

    def accepted(self):
        return np.array([[self.drafts, 0], [self.drafts // 2, 0]]) * self.calls.count("on")

    def split(self, prompt, concurrency):
        return {"target": 0.7, "draft": 0.2, "other": 0.1}


def load(gains, steps=20, drafts=10, concurrency=1):
    return measure.compare(MadeUpEngine(gains, steps, drafts), [[1]], concurrency, 60)


def report_of(*loads, complete=True):
    advice = {"complete": complete, "recommended": report.recommend(SPEC, loads)}
    return HEADER | {"loads": list(loads)} | advice


@pytest.mark.parametrize(
    ("measured", "expected", "advice"),
    [
        (
            {"gains": [2, 2.1, 1.9, 2]},
            "faster",
            "pays at concurrency 1. Serve with:\n  vllm serve large --dtype half --spec",
        ),
        ({"gains": [0.9, 0.91, 0.9, 0.92]}, "no_gain", "Do not speculate with this drafter"),
        ({"gains": [3, 0.8, 2.5, 0.9]}, "unclear", "No advice: at concurrency 1 the timings"),
        ({"gains": [0.5, 1.4, 0.6, 1.5]}, "unclear", "No advice: at concurrency 1 the timings"),
        # Another program slowed the off side.
        (
            {"gains": [2] * 4, "steps": 58, "drafts": 50},
            "unexplained",
            "No advice: at concurrency 1",
        ),
        ({"gains": [2] * 4, "steps": 60, "drafts": 0}, "no_drafts", "chose not to draft"),
        ({"gains": [0.8] * 4, "steps": 60, "drafts": 0}, "no_drafts", "chose not to draft"),
        # The planner tried a few drafts, and then the timings are only noise.
        (
            {"gains": [0.5, 1.4, 0.6, 1.5], "steps": 59, "drafts": 3},
            "no_drafts",
            "chose not to draft",
        ),
    ],
)
def test_advice_needs_a_gain_that_drafts_explain_outside_the_noise(measured, expected, advice):
    result = report_of(only := load(**measured))
    assert only["verdict"] == expected
    assert result["recommended"] == (SPEC if expected == "faster" else None)
    assert advice in (text := report.table(result))
    interval = "(95% interval {:.2f} to {:.2f}, over 4 rounds)".format(*only["gain_interval"])
    assert (interval in text) == (only["gain"] <= only["gain_in_steps"])


def test_no_gain_is_printed_that_drafts_cannot_explain():
    text = report.table(report_of(load([15.9] * 4, steps=30)))
    assert "1 at a time: at most 2.00x" in text
    assert "15.90x" not in text


def test_shares_come_with_their_counts():
    text = report.table(report_of(load([1] * 4, steps=59, drafts=2)))
    assert "drafted in 8 of 232 decoding steps, and chose not to in the rest" in text
    assert "by position: 50% (4/8)\n" in text


def test_advice_names_only_the_concurrencies_that_gained():
    text = report.table(report_of(load([2] * 4), load([0.5] * 4, concurrency=4)))
    assert "pays at concurrency 1. " in text
    assert [line.count("#") for line in text.splitlines()[1:5]] == [6, 12, 24, 12]


def test_a_stopped_run_does_not_advise_against_speculating():
    assert "No advice" in report.table(report_of(load([0.9] * 4), complete=False))


@pytest.mark.parametrize("num_rounds", [4, 8, 30])
def test_the_interval_holds_the_true_gain_19_times_in_20(num_rounds):
    rng, hits = random.Random(num_rounds), 0
    for _ in range(400):
        noise = [(rng.lognormvariate(0, 0.2), rng.lognormvariate(0, 0.2)) for _ in range(30)]
        rounds = [Round(Work(60, 1.5 * a, 60), Work(60, b, 20)) for a, b in noise[:num_rounds]]
        low, high = verdict.interval(rounds)
        hits += low < 1.5 < high
    assert math.isclose(hits / 400, 0.95, abs_tol=0.03)


def test_each_side_goes_first_equally_often():
    measure.compare(engine := MadeUpEngine([1] * 4, 60, 0), [[1]], 1, 60)
    assert engine.calls == ["off", "on", "on", "off"] * 2


def test_every_prompt_runs_in_full_batches():
    assert list(measure.batches([1, 2, 3], 2)) == [[1, 2], [3, 1], [2, 3], [1, 2]]
    assert list(measure.batches(list(range(9)), 2))[-2:] == [[6, 7], [8, 0]]


def test_a_full_disk_under_one_output_loses_none_of_the_others(tmp_path, capsys):
    result = report_of(load([2] * 4))
    assert not outputs.write(result, Path("/dev/full"), tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    printed = capsys.readouterr()
    assert printed.err == "volley bench: Cannot write /dev/full: No space left on device.\n"
    assert json.dumps(result, indent=2) in printed.out


def test_a_full_disk_leaves_an_earlier_report_whole(tmp_path, capsys):
    (path := tmp_path / "report.json").write_text("earlier")
    with files_limited_to(100):
        assert not outputs.write(report_of(load([2] * 4)), path, None)
    assert [it.read_text() for it in tmp_path.iterdir()] == ["earlier"]
    assert f"Cannot write {path}" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--json", "absent/report.json"], "Cannot write"),
        (["--plot", "plot.txt"], ".png, .svg or .pdf"),
        (["--plot", "a.png", "--json", "a.png"], "Give each its own file"),
        (["--prompts", "absent.txt"], "Cannot read"),
    ],
)
def test_a_bad_file_is_refused_before_the_run(flags, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert cli.main(["bench", "model", *flags]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("model --drafts 0", "'0' is not a whole number above 0"),
        ("model --limit -1", "not a whole number above 0"),
        ("model --concurrency 1,,4", "not a whole number above 0"),
        ("model drafter", "unrecognized arguments: drafter"),
        ("--dtype half model", "put vLLM's flags, such as --dtype, after the model"),
    ],
)
def test_a_bad_argument_is_refused_by_the_parser(arguments, message, capsys):
    with pytest.raises(SystemExit):
        cli.main(["bench", *arguments.split()])
    assert message in capsys.readouterr().err


class Loading(Exception):
    """Every check has passed, and the engine would now start with these arguments."""


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Does the part of the command that runs in its child, as far as loading the target."""

    def load_engine(target, spec, **arguments):
        raise Loading(arguments | {"speculative_config": spec})

    monkeypatch.setattr(measure, "Engine", load_engine)
    monkeypatch.chdir(tmp_path)
    add_tokenizer(make_tiny("target"))

    def start(flags, prompt="w1 w2"):
        args = cli.parse(["bench", "target", *flags.split()])
        next(command.measure(args, [[{"role": "user", "content": prompt}]]))

    return start


def test_flags_reach_the_engine(start):
    with pytest.raises(Loading) as loading:
        start(
            "--draft target --drafts 3 --concurrency 2,5 -tp 2 --max-model-len 64 --dtype float32 "
            "--kv-cache-memory-bytes 8M --revision v2"
        )
    assert loading.value.args[0] == {
        "speculative_config": {"method": "volley", "model": "target", "num_speculative_tokens": 3},
        "max_num_seqs": 5,
        "tensor_parallel_size": 2,
        "max_model_len": 64,
        "dtype": "float32",
        "kv_cache_memory_bytes": 8 << 20,
        "revision": "v2",
        "enable_prefix_caching": False,
    }


def test_several_drafters_are_all_checked_first_and_then_ranked(start, monkeypatch):
    with pytest.raises(ValueError, match="/no/such/folder"):
        start("--draft target --draft /no/such/folder")

    def engine(target, spec, **arguments):
        gain, steps = {"target": (1.2, 40), "suffix": (2, 20), "ngram": (3, 58)}[spec["model"]]
        engine = MadeUpEngine([gain] * 99, steps, 50)
        engine.close = lambda: None
        return engine

    monkeypatch.setattr(measure, "Engine", engine)
    flags = "bench target --draft target --draft ngram --draft suffix --concurrency 1"
    prompts = [[{"role": "user", "content": "w1 w2"}]]
    *_, result = command.measure(cli.parse([*flags.split(), "--max-tokens", "60"]), prompts)
    assert result["recommended"] == {"method": "volley", "model": "suffix"}
    # The highest gain is one that no saved steps explain.
    assert [it["speculative_config"]["model"] for it in result["others"]] == ["target", "ngram"]
    assert report.table(result).endswith("1. suffix: 2.00x\n  2. target: 1.20x\n  3. ngram: 1.03x")


def test_without_drafts_k_is_left_to_the_engine_and_the_help_names_no_number(start, capsys):
    with pytest.raises(Loading) as loading:
        start("--draft target")
    assert loading.value.args[0]["speculative_config"] == {"method": "volley", "model": "target"}
    with pytest.raises(SystemExit):
        cli.parse(["bench", "--help"])
    (text,) = re.findall(r"^  --drafts K(.*?)^  --", capsys.readouterr().out, re.M | re.S)
    assert "default: as when serving" in " ".join(text.split())
    assert not re.search(r"\d", text)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--dtpye half", "unrecognized arguments: --dtpye"),
        ("--dtype float7", "invalid choice: 'float7'"),
        ("--quantization nonsense", "Unknown quantization method: nonsense"),
        ("--speculative-config {}", "Give --draft and --drafts"),
        ("--hf-token secret", "set HF_TOKEN instead"),
        ("--enable-prefix-caching", "Drop --enable-prefix-caching"),
        ("--max-num-seqs 4", "cannot run 16 requests at once"),
        ("--max-model-len 16", "Prompt 1 has 20 tokens, and the context holds 16"),
    ],
)
def test_a_bad_flag_is_refused_before_the_target_loads(flags, message, start):
    with pytest.raises(ValueError, match=message):
        start(flags, prompt="w1 " * 20)


@pytest.mark.parametrize("role", ["target", "drafter"])
def test_damaged_weights_are_refused_before_the_target_loads(role, start):
    add_tokenizer(make_tiny("drafter"))
    Path(role, "model.safetensors").write_bytes(b"")
    with pytest.raises(
        ValueError, match=f"{role}'s weights file {role}/model.safetensors is empty"
    ):
        start("--draft drafter")


def test_a_platform_that_ignores_the_requests_switch_is_refused(start, monkeypatch):
    monkeypatch.setattr(type(current_platform), "speculator_traits", DeviceTraits())
    with pytest.raises(ValueError, match=r"both sides would be the same.*vllm bench throughput"):
        start("")


def test_a_records_prediction_schema_and_tools_reach_its_prompt(tmp_path):
    schema = {"type": "object", "properties": {"city": {"type": "string"}}}
    tool = {"type": "function", "function": {"name": "weather", "parameters": schema}}
    records = [
        {"prediction": {"type": "content", "content": "w2 w3"}},
        {
            "response_format": {
                "type": "json_schema",
                "json_schema": {"name": "a", "schema": schema},
            }
        },
        {"tools": [tool], "tool_choice": "required"},
    ]
    file = tmp_path / "prompts.jsonl"
    file.write_text("\n".join(json.dumps({"prompt": "w1"} | it) for it in records))
    predicted, formatted, calling = prompts = [measure.Prompt() for _ in records]
    for prompt, messages in zip(
        prompts, conversations.load(file, with_settings=True).conversations, strict=True
    ):
        run._add_settings(prompt, messages[0])
    assert (predicted.prediction, predicted.structured_outputs) == ("w2 w3", None)
    assert formatted.structured_outputs.json == schema
    assert "weather" in json.dumps(calling.structured_outputs.json)
