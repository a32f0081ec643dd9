"""Saving an engine's weights, and functions that a test hands to its workers."""

import shutil
from pathlib import Path


def save(llm, model, folder):
    """Returns the arguments of an engine that loads what was saved."""
    folder.mkdir()
    llm.llm_engine.engine_core.save_sharded_state(str(folder))
    shutil.copy(Path(model, "config.json"), folder)
    return {"model": str(folder), "load_format": "sharded_state"}


def parameter_sums(model):
    return {name: it.double().sum().item() for name, it in model.named_parameters()}


def negate_outputs(model):
    for name, parameter in model.named_parameters():
        if name.endswith(("o_proj.weight", "kv_b_proj.weight", "w2_weight")):
            parameter.data.neg_()
