import dataclasses
from pathlib import Path

import pytest

from vllm_volley.patch import ledger, triton_placeholder


@pytest.fixture
def make_patch(monkeypatch):
    monkeypatch.setattr(ledger, "_applied", set())

    def make_patch(calls, **fields):
        def replace(target):
            calls.append(target)
            return target

        return dataclasses.replace(triton_placeholder.PATCH, replace=replace, **fields)

    return make_patch


def test_a_patch_is_applied_once_and_only_where_it_belongs(make_patch):
    calls = []
    patches = (make_patch(calls, process="worker"),)
    ledger.apply("other", process="worker", patches=patches)
    ledger.apply("cpu", patches=patches)
    assert not calls
    ledger.apply("cpu", process="worker", patches=patches)
    ledger.apply("cpu", process="worker", patches=patches)
    assert [target.__name__ for target in calls] == ["TritonPlaceholder"]


@pytest.mark.parametrize(
    ("change", "problem"),
    [({"target": "vllm.envs:gone"}, "does not exist"), ({"parameters": ("x",)}, "instead of")],
)
def test_a_changed_vllm_is_refused_before_anything_is_patched(change, problem, make_patch):
    calls = []
    patches = make_patch(calls), make_patch(calls, name="stale", **change)
    with pytest.raises(RuntimeError, match=rf"'stale'.*{problem}.*vLLM 0\.35"):
        ledger.apply("cpu", patches=patches)
    assert not calls


def test_a_patch_may_target_a_value_which_must_exist(make_patch):
    calls = []
    logger = make_patch(calls, target="vllm.envs:logger", parameters=None)
    with pytest.raises(RuntimeError, match="does not exist"):
        ledger.find(dataclasses.replace(logger, target="vllm.envs:gone"))
    ledger.apply("cpu", patches=(logger,))
    assert [target.name for target in calls] == ["vllm.envs"]


def test_every_file_that_declares_a_patch_is_in_the_ledger_under_its_own_name():
    files = Path(ledger.__file__).parent.glob("*.py")
    declaring = {file.stem for file in files if "Patch(" in file.read_text()}
    names = [patch.name for patch in ledger.PATCHES]
    assert {name.split(".")[0] for name in names} == declaring
    assert len(set(names)) == len(names)
