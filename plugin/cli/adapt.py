"""`volley adapt`: whatever can be refused is refused before torch is imported."""

import argparse
from importlib.util import find_spec

from .. import conversations
from ..adapt.job import Job


def run(args: argparse.Namespace) -> int:
    job = Job(**{name: value for name, value in vars(args).items() if name != "command"})
    job.check_folder()
    data = conversations.read(job.data)
    if missing := [name for name in ("transformers", "peft", "accelerate") if not find_spec(name)]:
        raise ValueError(
            f"This needs {' and '.join(missing)}. In Volley's source, run: pip install '.[adapt]'"
        )
    from ..adapt.run import run as adapt

    try:
        adapt(job, data)
    except KeyboardInterrupt:
        print("\nStopped. The same command resumes.")
        return 130
    return 0
