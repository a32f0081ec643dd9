import dataclasses

import pytest

from vllm_volley.patch import ledger


@pytest.fixture
def make_patch(monkeypatch):
    monkeypatch.setattr(ledger, "_applied", set())
    return lambda **fields: dataclasses.replace(ledger.PATCHES[0], **fields)


def test_a_patch_is_applied_once_and_only_on_its_backends(make_patch):
    calls = []
    patches = (make_patch(apply=calls.append),)
    ledger.apply("cuda", patches)
    assert not calls
    ledger.apply("cpu", patches)
    ledger.apply("cpu", patches)
    assert [target.__name__ for target in calls] == ["TritonPlaceholder"]


@pytest.mark.parametrize(
    ("change", "problem"),
    [({"target": "vllm.envs:gone"}, "does not exist"), ({"parameters": ("x",)}, "instead of")],
)
def test_a_changed_host_is_refused_before_anything_is_patched(change, problem, make_patch):
    calls = []
    patches = make_patch(apply=calls.append), make_patch(name="stale", **change)
    with pytest.raises(RuntimeError, match=rf"'stale'.*{problem}.*vLLM 0\.35"):
        ledger.apply("cpu", patches)
    assert not calls
