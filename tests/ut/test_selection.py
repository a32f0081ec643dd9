from types import SimpleNamespace

import pytest

from vllm_volley import envs, releases
from vllm_volley.backends import selection
from vllm_volley.backends.selection import Machine, choose

BARE = Machine()
GPU = Machine(cuda_visible=True, cuda_usable=True)
BROKEN_GPU = Machine(cuda_visible=True)
NPU = Machine(ascend_visible=True, ascend_problem=None)
BROKEN_NPU = Machine(ascend_visible=True, ascend_problem="CANN is missing")
CLAIMED = Machine(ascend_visible=True, rival="the 'other' plugin")
VENDORS = Machine(ascend_visible=True, rival="vllm-ascend")


@pytest.mark.parametrize(
    ("wanted", "machine", "expected"),
    [
        ("auto", BARE, "cpu"),
        ("auto", GPU, "cuda"),
        ("auto", Machine(other_device="rocm"), None),
        ("auto", CLAIMED, None),
        ("auto", VENDORS, "vllm-ascend"),
        ("vllm-ascend", VENDORS, "vllm-ascend"),
        ("cuda", GPU, "cuda"),
        ("cpu", GPU, "cpu"),
        ("cpu", BROKEN_GPU, "cpu"),
        ("auto", NPU, "ascend"),
        ("cpu", BROKEN_NPU, "cpu"),
    ],
)
def test_backend_follows_the_setting_and_the_devices(wanted, machine, expected):
    assert choose(wanted, machine) == expected


@pytest.mark.parametrize(
    ("wanted", "machine", "message"),
    [
        ("cuda", BARE, "no NVIDIA GPU.*one of: cpu, off"),
        ("ascend", GPU, "no Ascend NPU.*one of: cuda, cpu, off"),
        ("auto", BROKEN_GPU, "GPU is present, but.*one of: cpu, off"),
        ("auto", BROKEN_NPU, "CANN is missing.*one of: cpu, off"),
        ("cpu", CLAIMED, "'other' plugin has claimed.*one of: auto, off"),
        ("ascend", VENDORS, "set VLLM_PLUGINS=volley.*one of: vllm-ascend, auto, off"),
        ("vllm-ascend", NPU, "not installed.*one of: ascend, cpu, off"),
    ],
)
def test_an_unusable_backend_is_refused_with_the_choices(wanted, machine, message):
    with pytest.raises(RuntimeError, match=message):
        choose(wanted, machine)


@pytest.mark.parametrize(("value", "expected"), [("", "auto"), (" CPU ", "cpu")])
def test_blanks_and_case_are_forgiven(value, expected, monkeypatch):
    monkeypatch.setenv("VOLLEY_BACKEND", value)
    assert envs.VOLLEY_BACKEND.read() == expected


@pytest.mark.parametrize(
    ("answer", "allowed", "rival"),
    [
        (lambda: "other.Platform", None, "the 'other' plugin"),
        (lambda: "other.Platform", "volley", None),
        (lambda: None, None, None),
        (lambda: 1 / 0, None, None),
    ],
)
def test_another_plugin_is_a_rival_only_if_it_activates(answer, allowed, rival, monkeypatch):
    plugin = SimpleNamespace(name="other", module="other", load=lambda: answer)
    monkeypatch.setattr(selection, "entry_points", lambda group: [plugin])
    if allowed:
        monkeypatch.setenv("VLLM_PLUGINS", allowed)
    assert selection.inspect_machine().rival == rival


def test_each_backend_has_its_own_releases(monkeypatch):
    machine = selection.Machine(ascend_visible=True, ascend_problem=None)
    monkeypatch.setattr(releases, "version", lambda _: "0.36.1rc2")
    assert selection.choose("cpu", machine) == "cpu"
    with pytest.raises(
        releases.Untested, match=r"ascend backend is tested on vLLM 0\.35, but 0\.36"
    ):
        selection.choose("auto", machine)
    monkeypatch.setenv("VOLLEY_ALLOW_UNTESTED_VLLM", "1")
    assert selection.choose("auto", machine) == "ascend"


def test_a_release_is_told_by_its_whole_number(monkeypatch):
    monkeypatch.setattr(releases, "version", lambda _: "0.350.1")
    with pytest.raises(releases.Untested, match=r"0\.35 and 0\.36, but 0\.350\.1"):
        releases.check()


@pytest.fixture(autouse=True)
def _on_a_release_that_every_backend_supports(monkeypatch):
    monkeypatch.setattr(releases, "version", lambda _: "0.35.0")
