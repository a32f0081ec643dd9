"""Checks the backend and the simulated NPU against the real torch_npu, with no device."""

import ast
import functools
import inspect
import runpy
import sys
from pathlib import Path

import torch
import torch_npu
from torch.utils._pytree import tree_leaves

from tests.ascend import builds
from tests.kernels.builds import ROOT

# The reference gives these results no meaning here, so the simulated NPU's have another shape.
UNUSED = {"npu_fused_infer_attention_score": 1, "npu_moe_init_routing_v2": 3}
UNUSED |= {"npu_fused_infer_attention_score_v2": 1, "npu_kv_rmsnorm_rope_cache": 0}


def replay_calls(folder):
    for (name, *_), (args, kwargs, expected) in builds.records(folder, "call").items():
        if name == "npu_top_k_top_p" and len(args) < 3:
            continue  # Its Meta kernel lacks the schema's default for k, which vllm-ascend uses.
        # The cast has a Meta kernel only under its inner name.
        function = torch.ops.npu._npu_format_cast if "cast" in name else getattr(torch_npu, name)
        actual = function(*args, **kwargs)
        ours, theirs = (
            [(it.shape, it.dtype) for it in tree_leaves(results) if it is not None][
                : UNUSED.get(name)
            ]
            for results in (expected, actual)
        )
        assert ours == theirs, (name, ours, theirs)
        print("replayed", name)


def check_names():
    """Each chain of attributes that starts at `torch_npu` or `npu`, anywhere in the package."""
    for path in (ROOT / "plugin").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute):
                root, *names = ast.unparse(node).split(".")
                if root in ("torch_npu", "npu") and "".join(names).isidentifier():
                    if names[0] == "config":  # Its settings can be written, but not read.
                        assert names[-1] in inspect.getsource(torch.npu.npu_config)
                        continue
                    functools.reduce(getattr, names, torch.npu if root == "npu" else torch_npu)
                    print("found", names[-1])
    # The runner hands `torch.npu`'s streams to torch's own functions.
    assert issubclass(torch.npu.Stream, torch.Stream)
    source = inspect.getsource(torch_npu.npu.graphs)
    assert "self.graph_dispatch_mode = " in source
    assert hasattr(torch_npu.npu.graphs._GraphDispatchMode, "update_stream")


def check_simulated_npu():
    """vLLM may call anything that the simulated NPU offers."""

    def check(definitions, owner, names):
        for node in definitions:
            if names and getattr(node, "name", None) not in names:
                continue
            if isinstance(node, ast.ClassDef):
                check(node.body, getattr(owner, node.name), ())
            elif isinstance(node, ast.FunctionDef) and not node.name.startswith("_"):
                theirs = list(inspect.signature(getattr(owner, node.name)).parameters)
                ours = [argument.arg for argument in node.args.args]
                assert ours == theirs[: len(ours)], (node.name, ours, theirs)
                print("matched", node.name)

    for file, owner, names in (
        ("npu/__init__.py", torch.npu, ()),
        ("npu/utils.py", torch.npu.utils, ()),
        ("graphs.py", torch.npu, ("NPUGraph", "Stream", "graph")),
    ):
        source = Path(builds.HERE, "simulated_npu/torch_npu", file).read_text()
        check(ast.parse(source).body, owner, names)


def check_rules():
    """Each rule that the simulated NPU has from torch_npu's C++ must be in the compiled library."""
    library = Path(torch_npu.__file__).with_name("lib").joinpath("libtorch_npu.so").read_bytes()
    rules = runpy.run_path(str(builds.HERE / "simulated_npu/torch_npu/rules.py"))
    for message in rules["MESSAGES"].values():
        assert message.encode() in library, message


replay_calls(sys.argv[1])
check_rules()
check_names()
check_simulated_npu()
