"""What tests build, install or train is kept, and made again only when an input changes."""

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

CACHE = Path(os.environ.get("VOLLEY_BUILD_CACHE") or Path(__file__).parents[1] / "build/cache")


def cached(name, fill, *inputs):
    """A folder that `fill(folder)` has filled. Of an input that is a Path, the contents count.

    The file that defines `fill` is an input too. Suites that run at once wait for each other.
    """
    digest = hashlib.sha256(sys.implementation.cache_tag.encode())
    for value in Path(fill.__code__.co_filename), *inputs:
        digest.update(_contents(value) if isinstance(value, Path) else repr(value).encode())
    folder = CACHE.absolute() / f"{name}-{digest.hexdigest()[:16]}"
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(f"{folder}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / ".complete").exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            fill(folder)
            (folder / ".complete").touch()
    return folder


def _contents(path):
    if path.is_file():
        return path.name.encode() + path.read_bytes()
    return b"".join(_contents(it) for it in sorted(path.iterdir()) if it.name != "__pycache__")


def version_of(compiler):
    return subprocess.check_output([compiler, "--version"])
