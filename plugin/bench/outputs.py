"""Writes a report to the terminal and to the files that were asked for."""

import json
import os
import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from ..disk import write_whole
from . import report


def check(json_path: Path | None, plot_path: Path | None) -> None:
    for path in filter(None, (json_path, plot_path)):
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise ValueError(f"Cannot write {path}. Name a file in a folder that you can write to.")
    if plot_path and plot_path.suffix not in (".png", ".svg", ".pdf"):
        raise ValueError(f"Cannot draw {plot_path}. End its name in .png, .svg or .pdf.")
    if plot_path and plot_path == json_path:
        raise ValueError(f"--json and --plot both name {plot_path}. Give each its own file.")
    if plot_path and not find_spec("matplotlib"):
        raise ValueError("--plot needs matplotlib. Run: pip install matplotlib")


def write(result: report.Report, json_path: Path | None, plot_path: Path | None) -> bool:
    """Tries every output, even if one fails. Returns whether all of them were written."""
    text = json.dumps(result, indent=2) + "\n"
    written = [_print(report.table(result))]
    if json_path:
        written.append(_save(json_path, text.encode()))
    if plot_path:
        written.append(_save(plot_path, report.plot(result, plot_path.suffix[1:])))
    if json_path and not written[1]:
        _print(f"\nThis was meant for {json_path}:\n{text}")
    return all(written)


def _print(text: str) -> bool:
    try:
        print(text, flush=True)
    except OSError as error:
        # Python would try the buffered text again as it exits, and print that failure too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _failed("the table", error)
    return True


def _save(path: Path, data: bytes) -> bool:
    """Replaces an earlier report only with a whole one. A link or a device is written through."""
    is_replaceable = path.is_file() and not path.is_symlink() and os.access(path.parent, os.W_OK)
    try:
        if is_replaceable or not os.path.lexists(path):
            write_whole(path, data)
        else:
            path.write_bytes(data)
    except OSError as error:
        return _failed(str(path), error)
    return True


def _failed(name: str, error: OSError) -> bool:
    with suppress(OSError):
        print(f"volley bench: Cannot write {name}: {error.strerror}.", file=sys.stderr)
    return False
