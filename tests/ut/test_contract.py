"""What Volley relies on in vLLM is declared, and a change on either side is found and named."""

import dataclasses
import os
import re
import shutil
from importlib.metadata import version

import pytest

from tools import contract
from tools.contract import __main__ as command
from tools.contract import report
from tools.contract.uses import Scan
from vllm_volley.backends.base.host_kernels.implementation import IMPLEMENTATIONS
from vllm_volley.patch import ledger, triton_placeholder
from vllm_volley.releases import KNOWN, release_of

RELEASE = release_of(version("vllm"))
WORKER, BATCH = "v1/worker/gpu_worker.py", "v1/worker/gpu/input_batch.py"
QUEUE, ATTENTION = "distributed/device_communicators/shm_broadcast.py", "v1/attention/backend.py"
# Files of vLLM's, a pattern, what replaces it, and the lines that the check must then print.
CHANGES_TO_VLLM = {
    "a kernel's parameters swap": (
        BATCH,
        r"(def _expand_idx_mapping_kernel\(\s+)(\w+)(,\s+)(\w+)",
        r"\1\4\3\2",
        [r"changed .*:_expand_idx_mapping_kernel \(.*/host_kernels.*now: replaces \(expand"],
    ),
    "a kernel's body changes": (
        BATCH,
        r"(?s)(def _post_update_kernel\(.*?\n\):\n)",
        r"\1    tl.debug_barrier()\n",
        [r"rewritten .*:_post_update_kernel "],
    ),
    "the kernel below a replaced launcher changes": (
        "v1/worker/gpu/spec_decode/dflash/speculator.py",
        r"(?s)(def _prepare_dflash_inputs_kernel\(.*?\n\):\n)",
        r"\1    tl.debug_barrier()\n",
        [r"rewritten .*:prepare_dflash_inputs "],
    ),
    "an overridden method's body changes": (
        "v1/core/sched/scheduler.py",
        r"(?s)(def _update_after_schedule\(.*?:\n)",
        r"\1        self.reset()\n",
        [r"rewritten .*:Scheduler._update_after_schedule "],
    ),
    "a kernel gains a docstring and a comment": (
        "v1/worker/gpu/sample/min_p.py",
        r"(?s)(def _min_p_kernel\(.*?\n\):\n)",
        r'\1    """Masks."""\n    # Each row.\n',
        [],
    ),
    "a config gains a field": (
        "config/speculative.py",
        r"    use_local_argmax_reduction: bool",
        r"    draft_top_k: int = 0\n\g<0>",
        [r"new field +vllm.config.speculative:SpeculativeConfig.draft_top_k"],
    ),
    "a kernel goes": (
        "v1/worker/gpu/sample/logprob.py",
        "_ranks_kernel",
        "_rank_kernel",
        [
            r"gone .*:_ranks_kernel \(backends/base/host_kernels/logprobs.py",
            r"rewritten .*:compute_topk_scores \(patch/tied_logprobs.py",  # It launches that.
        ],
    ),
    "an overridden method is renamed": (
        WORKER,
        "_validate_triton",
        "_check_triton",
        [r"gone .*:Worker._validate_triton \(backends/cpu/worker.py"],
    ),
    "an overridden method takes more": (
        WORKER,
        r"def determine_available_memory\(self",
        r"\g<0>, spare=0",
        [
            r"changed .*:Worker.determine_available_memory .*was: overrides \(\).*\(spare=\)",
            r"misfit .*:Worker.determine_available_memory takes \(spare=\), but its override",
        ],
    ),
    "vLLM takes the name of a method of ours": (
        WORKER,
        r"    def sleep\(",
        r"    def check_saving(self): ...\n\g<0>",
        [r"undeclared .*:Worker.check_saving  overrides"],
    ),
    "a base class gains an abstract method": (
        ATTENTION,
        r"    @staticmethod\n    @abstractmethod\n    def get_name",
        r"    @abstractmethod\n    def get_colour(self): ...\n\g<0>",
        [r"changed .*AttentionBackend .*now: .*get_colour"],
    ),
    "a patched function takes more": (
        QUEUE,
        r"def wait\(self",
        r"\g<0>, spin",
        [r"changed .*:SpinCondition.wait \(patch/sleeping_queues.py.*now: patches \(spin"],
    ),
    "an attribute that a patch sets is renamed": (
        QUEUE,
        "busy_loop_s",
        "spin_s",
        [r"gone .*:SpinCondition.busy_loop_s \(patch/sleeping_queues.py"],
    ),
    "a private method is renamed": (
        "model_executor/layers/rotary_embedding/base.py",
        "_match_cos_sin_cache_dtype",
        "_table_like",
        [r"gone .*:RotaryEmbedding._match_cos_sin_cache_dtype "],
    ),
    "a private global is renamed": (
        "distributed/parallel_state.py",
        r"\b_TP\b",
        "_TENSOR_PARALLEL",
        [r"gone +vllm.distributed.parallel_state:_TP "],
    ),
    "an attribute of an untyped object is renamed": (
        "v1/kv_cache_interface.py v1/core/single_type_kv_cache_manager.py",
        "def max_allocated_blocks_per_request",
        "def most_blocks",
        [r"gone +\*.max_allocated_blocks_per_request \(backends/cpu/worker.py"],
    ),
    "an imported name goes": (
        "utils/torch_utils.py",
        "OMP_NUM_THREADS_SET_BY_VLLM",
        "THREADS_SET",
        [r"gone .*:OMP_NUM_THREADS_SET_BY_VLLM ", r"misfit .*_SET_BY_VLLM does not exist"],
    ),
    "a called function needs more": (
        "utils/torch_utils.py",
        r"def available_cpu_count\(",
        r"\g<0>node",
        [r"changed .*:available_cpu_count .*now: calls \(\*, node\)"],
    ),
    "a called function gains an option": (
        "forward_context.py",
        r"def get_forward_context\(",
        r"\g<0>strict=True",
        [],
    ),
}
NEW_FILE = """
import vllm.envs
from vllm.config import VllmConfig
from vllm.v1.worker import mamba_utils
from vllm.v1.worker.gpu_worker import Worker
from .backends.host_kernels.implementation import replaces

class Napping(Worker):
    def sleep(self, depth): ...

    def peek(self, config: VllmConfig, anything):
        vllm.envs.VLLM_ENGINE_READY_TIMEOUT_S = config.load_config.pt_load_map_location
        return self._weight_checksum_prefix(), anything._get_sleep_parameters

@replaces("mamba_utils.precopy_mamba_align_fused_kernel")
def implementation(grid): ...

OTHER = f"{mamba_utils.__name__}.postprocess_mamba_fused_kernel"
"""
FROM_NEW_FILE = [
    r"undeclared .*:Worker.sleep  overrides \(level=\) body \w+ \(new.py:9\)",
    r"misfit .*:Worker.sleep takes \(level=\), but its override takes \(depth\)",
    r"undeclared +vllm.envs:VLLM_ENGINE_READY_TIMEOUT_S  sets",
    r"undeclared .*:LoadConfig.pt_load_map_location  reads",
    r"undeclared .*:Worker._weight_checksum_prefix  calls",
    r"undeclared +\*._get_sleep_parameters  reads",
    r"undeclared .*mamba_utils:precopy_mamba_align_fused_kernel  replaces",
    r"undeclared .*mamba_utils:postprocess_mamba_fused_kernel  replaces",
]


@pytest.fixture(scope="module")
def scan():
    return report.scan()


@pytest.fixture(scope="module")
def after_changes(scan, tmp_path_factory):
    """What the check prints once all the changes above are made, to copies of both packages."""
    folder, skip = tmp_path_factory.mktemp("changed"), shutil.ignore_patterns("__pycache__")
    for source in (report.VOLLEY, report.VLLM):
        shutil.copytree(source, folder / source.name, ignore=skip, copy_function=os.symlink)
    for names, pattern, replacement, _ in CHANGES_TO_VLLM.values():
        for file in (folder / "vllm" / name for name in names.split()):
            text, count = re.subn(pattern, replacement, file.read_text())
            assert count, pattern
            file.unlink()  # It is a link to the installed file.
            file.write_text(text)
    (folder / report.VOLLEY.name / "new.py").write_text(NEW_FILE)
    changed = Scan(folder / report.VOLLEY.name, folder / "vllm", ledger.PATCHES)
    return [
        " ".join(it.splitlines()) for it in report.differences(changed, report.declaration(scan))
    ]


def test_the_source_and_the_installed_vllm_are_as_declared(scan):
    differences = "\n".join(report.differences(scan, contract.read(RELEASE)))
    assert not differences, f"{differences}\nIf these are meant, run: {contract.UPDATE}"


@pytest.mark.parametrize("change", [name for name, it in CHANGES_TO_VLLM.items() if it[-1]])
def test_a_change_to_vllm_is_named(change, after_changes):
    for line in CHANGES_TO_VLLM[change][-1]:
        assert any(re.match(line, it) for it in after_changes), after_changes


@pytest.mark.parametrize("line", FROM_NEW_FILE)
def test_a_new_use_of_vllm_is_named(line, after_changes):
    assert any(re.match(line, it) for it in after_changes), after_changes


def test_nothing_else_is_reported(after_changes):
    expected = "|".join(line for *_, lines in CHANGES_TO_VLLM.values() for line in lines)
    assert not [it for it in after_changes if not re.match(expected, it) and "(new.py" not in it]


def test_every_implementation_and_patch_is_found(scan):
    roles = {name.replace(":", "."): use.role for name, use in scan.uses.items() if use.found}
    assert {roles[name] for name in IMPLEMENTATIONS} == {"replaces"}
    targets = [it.target.replace(":", ".") for it in ledger.PATCHES]
    assert {roles[name] for name in targets if name.startswith("vllm.")} <= {"patches", "replaces"}


@pytest.fixture
def run(scan, tmp_path, monkeypatch, capsys):
    """Runs the command on a declaration that has one name, which nothing uses."""
    monkeypatch.setenv("VOLLEY_BACKEND", "cpu")  # The command changes it.
    monkeypatch.setattr(report, "scan", lambda host: scan)
    monkeypatch.setattr(ledger, "PATCHES", ())
    monkeypatch.setattr(contract, "FOLDER", tmp_path)
    contract.write(KNOWN[-1], {"vllm:old": "reads"})
    return lambda *arguments: (command.main(arguments), capsys.readouterr().out)


def test_the_command_fails_until_it_has_updated_the_declaration(run):
    status, output = run()
    assert (status, bool(re.search("^unused +vllm:old$", output, re.M))) == (1, True)
    assert [run("--update")[0], run()[0]] == [0, 0]


def test_the_command_names_a_patch_that_start_up_would_refuse(run, monkeypatch):
    stale = dataclasses.replace(triton_placeholder.PATCH, name="stale", parameters=("x",))
    monkeypatch.setattr(ledger, "PATCHES", (triton_placeholder.PATCH, stale))
    status, output = run("--update")
    assert (status, re.findall("^misfit +Volley's patch '(.*?)'", output, re.M)) == (1, ["stale"])


def test_the_declaration_is_not_rewritten_from_an_unsupported_vllm(run, monkeypatch):
    monkeypatch.setattr(command, "version", lambda _: "9.0.0")
    with pytest.raises(SystemExit):
        run("--update")
    assert contract.read("9.0") == {"vllm:old": "reads"}


def test_an_older_release_is_declared_by_its_differences(run, tmp_path):
    contract.write(KNOWN[-1], {"a": "reads", "b": "reads", "c": "reads"})
    contract.write(KNOWN[0], older := {"a": "reads", "b": "sets", "d": "reads"})
    assert contract.read(KNOWN[0]) == older
    assert "a " not in (tmp_path / f"declared-{KNOWN[0]}.txt").read_text()
