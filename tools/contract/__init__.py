"""Everything in vLLM that Volley relies on, as declared here. See docs/contributing/vllm.md.

`declared.txt` describes the newest supported release. An older one has a file of its differences.
What Volley relies on in vllm-ascend is declared in the same way, in place of a release.
"""

from pathlib import Path

from vllm_volley.releases import KNOWN

FOLDER = Path(__file__).parent
UPDATE = "python -m tools.contract --update"
# In an older release's file, for a name that only the newest has.
ABSENT = "absent"
VENDOR = "vllm-ascend"


def _file(release: str) -> Path:
    return FOLDER / (
        f"declared-{release}.txt" if release in (*KNOWN[:-1], VENDOR) else "declared.txt"
    )


def _read(release: str) -> dict[str, str]:
    lines = _file(release).read_text().splitlines()[1:] if _file(release).exists() else []
    return dict(line.split(maxsplit=1) for line in lines)


def read(release: str) -> dict[str, str]:
    """For each name, what Volley does with it and the form that it expects.

    A release that is not supported is compared with the newest that is.
    """
    newest = {} if release == VENDOR else _read(KNOWN[-1])
    return {name: it for name, it in (newest | _read(release)).items() if it != ABSENT}


def write(release: str, declared: dict[str, str]) -> None:
    if release in KNOWN[:-1]:
        newest = _read(KNOWN[-1])
        declared = dict.fromkeys(newest, ABSENT) | declared
        declared = {name: it for name, it in declared.items() if it != newest.get(name)}
    lines = (f"{name}  {declared[name]}\n" for name in sorted(declared))
    host, flag = (VENDOR, f" --{VENDOR}") if release == VENDOR else (f"vLLM {release}", "")
    header = f"# What Volley relies on in {host}. Written by `{UPDATE}{flag}`."
    _file(release).write_text(f"{header}\n{''.join(lines)}")
