"""How much memory this process may still take, and how much of it the KV cache gets."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

GIB = 1 << 30

# By cgroup version: its mount, the files with its limit and its use, and its prefix in memory.stat.
_CGROUP_V1 = ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
_CGROUP_V2 = ("sys/fs/cgroup", "memory.max", "memory.current", "")


class Memory(NamedTuple):
    total: int
    free: int

    def share(self, num_workers: int) -> "Memory":
        return Memory(self.total // num_workers, self.free // num_workers)


def measure(root: Path = Path("/")) -> Memory:
    """The tightest of the machine and each cgroup that holds this process."""
    machine = psutil.virtual_memory()
    bounds = [Memory(machine.total, machine.available), *_cgroups(root)]
    return Memory(min(bound.total for bound in bounds), min(bound.free for bound in bounds))


def _cgroups(root: Path) -> Iterator[Memory]:
    # vLLM's own helper reads the top cgroup only, and counts the cached checkpoint as used.
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit_file, usage_file, prefix = _CGROUP_V1 if controllers else _CGROUP_V2
        own = Path(path.lstrip("/"))
        for group in (root / mount / folder for folder in (own, *own.parents)):
            if not (limit := _read(group / limit_file)).isdigit():
                continue
            stats = dict(line.split() for line in _read(group / "memory.stat").splitlines())
            cached = sum(int(stats.get(f"{prefix}{age}_file", 0)) for age in ("active", "inactive"))
            used = int(_read(group / usage_file) or 0) - cached
            yield Memory(int(limit), max(0, int(limit) - used))


def _read(file: Path) -> str:
    try:
        return file.read_text().strip()
    except OSError:
        return ""


def kv_cache_bytes(
    memory: Memory,
    *,
    requested: int | None,
    utilization: float | None,
    in_use: int,
    one_request: int,
    max_requests: int,
) -> int:
    """The size of the KV cache.

    requested, utilization: --kv-cache-memory-bytes and --gpu-memory-utilization, if given.
    in_use: what the worker holds already.
    one_request: what a request of the greatest length needs.
    """
    if requested is not None:
        size, flag = requested, "--kv-cache-memory-bytes"
    elif utilization is not None:
        size, flag = int(memory.total * utilization) - in_use, "--gpu-memory-utilization"
        if size <= 0:
            raise ValueError(
                f"{flag} {utilization} leaves nothing for the KV cache: the worker already holds "
                f"{in_use / GIB:.1f} of {memory.total / GIB:.1f} GiB. Raise it, or drop it."
            )
    else:
        # Unlike a GPU's, this memory is shared with everything else on the machine.
        share = max(memory.free // 2, min(one_request, memory.free * 9 // 10))
        return min(share, one_request * max_requests)
    if size > memory.free:
        raise ValueError(
            f"{flag} asks for a KV cache of {size / GIB:.1f} GiB, but only "
            f"{memory.free / GIB:.1f} GiB of memory is free for each worker. Lower it, or drop it."
        )
    return size
