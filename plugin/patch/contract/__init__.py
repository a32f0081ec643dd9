"""Everything in vLLM that Volley relies on, as declared in `declared.txt`. See docs/vllm.md."""

import re
from pathlib import Path

from ...runtime import SUPPORTED_VERSION

FILE = Path(__file__).with_name("declared.txt")
UPDATE = "python -m vllm_volley.patch --update"
HEADER = f"# What Volley relies on in vLLM {SUPPORTED_VERSION}. Written by `{UPDATE}`."


def read() -> dict[str, str]:
    """For each name, what Volley does with it and the form that it expects."""
    lines = FILE.read_text().splitlines()[1:]
    return dict(line.split(maxsplit=1) for line in lines)


def write(declared: dict[str, str]) -> None:
    lines = (f"{name}  {declared[name]}\n" for name in sorted(declared))
    FILE.write_text(f"{HEADER}\n{''.join(lines)}")


def check_kernels() -> None:
    """Stops a worker if a kernel that it has replaced takes other parameters than declared.

    Twins take their arguments by position, so they would otherwise give wrong results in silence.
    """
    from vllm.triton_utils import dispatcher

    declared = read()
    for path, (original, _) in dispatcher._registry.items():
        entry = declared.get(":".join(path.rsplit(".", 1)), "")
        if not (written := re.match(r"replaces \((.*)\)", entry)):
            continue  # Another plugin has replaced it.
        expected = tuple(re.findall(r"\w+", written[1]))
        if (found := dispatcher._kernel_arg_names(original)) != expected:
            raise RuntimeError(
                f"Volley's replacement for {path} does not fit this vLLM: the kernel takes {found} "
                f"instead of {expected}. Install an unmodified vLLM {SUPPORTED_VERSION}.x, or set "
                "VOLLEY_BACKEND=off."
            )
