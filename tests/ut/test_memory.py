from types import SimpleNamespace

import pytest

from vllm_volley.backends.cpu import memory
from vllm_volley.backends.cpu.memory import Memory

V1, V2 = "sys/fs/cgroup/memory", "sys/fs/cgroup"


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        pytest.param({}, (1000, 800), id="no cgroups"),
        pytest.param(
            {"proc/self/cgroup": "0::/\n", f"{V2}/memory.max": "max\n"}, (1000, 800), id="no limit"
        ),
        pytest.param(
            {
                "proc/self/cgroup": "0::/\n",
                f"{V2}/memory.max": "400\n",
                f"{V2}/memory.current": "390\n",
                f"{V2}/memory.stat": "anon 90\nactive_file 100\ninactive_file 200\n",
            },
            (400, 310),
            id="a container whose page cache is full",
        ),
        pytest.param(
            {
                "proc/self/cgroup": "0::/slice/service\n",
                f"{V2}/slice/service/memory.max": "500",
                f"{V2}/slice/service/memory.current": "100",
                f"{V2}/slice/memory.max": "600",
                f"{V2}/slice/memory.current": "550",
            },
            (500, 50),
            id="a service in a crowded slice",
        ),
        pytest.param(
            {
                "proc/self/cgroup": "5:cpu,cpuacct:/other\n4:memory:/docker/1\n",
                f"{V1}/other/memory.limit_in_bytes": "1",
                f"{V1}/memory.limit_in_bytes": "300",
                f"{V1}/memory.usage_in_bytes": "200",
                f"{V1}/memory.stat": "inactive_file 1\ntotal_inactive_file 50",
            },
            (300, 150),
            id="version 1",
        ),
    ],
)
def test_free_memory_respects_cgroup_limits(files, expected, tmp_path, monkeypatch):
    machine = SimpleNamespace(total=1000, available=800)
    monkeypatch.setattr(memory.psutil, "virtual_memory", lambda: machine)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert memory.measure(tmp_path) == expected


def size(**changes):
    defaults = {
        "requested": None,
        "utilization": None,
        "in_use": 150,
        "one_request": 10,
        "max_requests": 256,
    }
    return memory.kv_cache_bytes(Memory(total=1000, free=800), **defaults | changes)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        pytest.param({}, 400, id="half of what is free"),
        pytest.param({"max_requests": 4}, 40, id="no more than can be used"),
        pytest.param({"one_request": 600}, 600, id="more if one request needs it"),
        pytest.param({"one_request": 5000}, 720, id="never everything"),
        pytest.param({"utilization": 0.5}, 350, id="utilization"),
        pytest.param({"requested": 7, "utilization": 0.5}, 7, id="bytes win"),
    ],
)
def test_kv_cache_size(changes, expected):
    assert size(**changes) == expected


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"requested": 801}, "--kv-cache-memory-bytes.*Lower"),
        ({"utilization": 0.99}, "--gpu-memory-utilization.*Lower"),
        ({"utilization": 0.1}, "leaves nothing.*Raise"),
    ],
)
def test_an_impossible_size_is_refused_by_its_flag(changes, message):
    with pytest.raises(ValueError, match=message):
        size(**changes)
