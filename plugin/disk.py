"""What Volley's readers and writers of files share."""

from pathlib import Path

# How a file starts when git has cloned it without Git LFS.
LFS_POINTER = b"version https://git-lfs"


def write_whole(path: Path, data: bytes | memoryview) -> None:
    """Writes atomically: after a kill or on a full disk, the file is as it was before."""
    staged = path.with_name(f".{path.name}.new")
    try:
        staged.write_bytes(data)
        staged.replace(path)
    finally:
        staged.unlink(missing_ok=True)
