"""`volley quantize`: saves what the CPU backend would quantize at each start."""

import argparse
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ..checkpoints import check_weights
from . import child, engine

# All but the weights, which vLLM fetches.
OTHER_FILES = ["*.json", "*.jinja", "*.model", "*.txt", "*.py"]


def run(args: argparse.Namespace) -> int:
    out = args.out.resolve()
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        raise ValueError(f"{args.out} is not an empty folder. Choose another --out.")
    check_weights("model", args.target)
    out.parent.mkdir(parents=True, exist_ok=True)
    variables = {"VLLM_LOGGING_LEVEL": "ERROR"} | os.environ | {"VOLLEY_BACKEND": "cpu"}
    # The folder appears whole, or not at all.
    with tempfile.TemporaryDirectory(dir=out.parent) as staging:
        (staged := Path(staging, out.name)).mkdir()
        job = args.target, args.bits, engine.flags_of(args), staged
        with child.running(f"{__name__}:write", *job, env=variables) as results:
            (count,) = results
        staged.replace(out)
    print(f"Saved {count} matrices in {args.bits} bits. Serve them with:\n  vllm serve {args.out}")
    return 0


def write(model: str, bits: int, flags: list[str], out: Path) -> Iterator[int]:
    from huggingface_hub import snapshot_download
    from vllm.model_executor.model_loader import get_model_loader

    from .. import runtime
    from ..backends.base.quantization import writing
    from ..backends.base.quantization.config import AT_LOAD
    from ..backends.cpu.products import quantize
    from . import dry_run

    fixed = "quantization", "quantization_config", "load_format", "tensor_parallel_size"
    refused = dict.fromkeys((*fixed, *engine.SPECULATION), "The saved model does not depend on it")
    arguments, name = engine.parse(flags, engine.REFUSED | refused), f"int{bits}_per_group_32"
    with engine.plain_errors():
        plain = engine.configure(model, **arguments).model_config
        if plain.quantization:
            raise ValueError(f"{model} is quantized already. Serve it as it is.")
        at_load = {"linear": name, "moe": name}
        config = engine.configure(model, quantization_config=at_load, **arguments)
        runtime.start_worker()
        with dry_run.first_worker(config):
            built, loader = dry_run.build_target(config), get_model_loader(config.load_config)
            loader.load_weights(built, config.model_config)
        if not Path(model).is_dir():
            snapshot_download(model, revision=plain.revision, allow_patterns=OTHER_FILES)
        files = sorted(
            map(Path, loader._prepare_weights(model, None, plain.revision, True, None)[1])
        )
        shapes = writing.quantized_shapes(built)
        writing.write(files, out, shapes, AT_LOAD[name], quantize)
    yield len(shapes)
