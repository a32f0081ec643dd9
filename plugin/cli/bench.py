"""`volley bench`: whatever can be refused is refused before a model is loaded."""

import argparse
import os
import pickle
import subprocess
import sys
from importlib.util import find_spec

from .. import bench, conversations
from ..bench.prompts import PROMPTS


def run(args: argparse.Namespace) -> int:
    prompts = [[{"role": "user", "content": prompt}] for prompt in PROMPTS]
    if args.prompts:
        prompts = list(map(conversations.question, conversations.read(args.prompts)))
    for path in filter(None, (args.json, args.plot)):
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise ValueError(f"Cannot write {path}. Name a file in a folder that you can write to.")
    if args.plot and args.plot.suffix not in (".png", ".svg", ".pdf"):
        raise ValueError(f"Cannot draw {args.plot}. End its name in .png, .svg or .pdf.")
    if args.plot and not find_spec("matplotlib"):
        raise ValueError("--plot needs matplotlib. Run: pip install matplotlib")
    command = [sys.executable, "-P", "-m", f"{bench.__name__}.run"]
    return subprocess.run(command, input=pickle.dumps((args, prompts[: args.limit]))).returncode
