"""The deployment files and workflows, against the metrics and releases that they name."""

import json
import re
from pathlib import Path

import pytest
import vllm

from vllm_volley.releases import KNOWN, SUPPORTED
from vllm_volley.spec_decode import transport

ROOT = Path(__file__).parents[2]
MANUAL = "docs/serving/deploying.md"
# What Prometheus appends to the name of each kind of metric.
SUFFIXES = {"gauge": [""], "counter": ["_total"], "histogram": ["_bucket", "_count", "_sum"]}


def find(pattern, path):
    found = re.findall(pattern, (ROOT / path).read_text(), re.S)
    assert found, f"{path} has nothing that matches {pattern}"
    return found


def exported_series():
    """vLLM's are read from its source, since registering them takes an engine's config."""
    folder = Path(vllm.__file__).parent / "v1"
    metrics = find(
        r'_(gauge|counter|histogram)_cls\(\s*name="(.*?)"', folder / "metrics/loggers.py"
    )
    counters = find(r'"(vllm:spec_decode_\w+)"', folder / "spec_decode/metrics.py")
    metrics += [("counter", name) for name in (*counters, *transport.COUNTERS)]
    metrics += [("gauge", name) for name in transport.GAUGES]
    return {name + suffix for kind, name in metrics for suffix in SUFFIXES[kind]}


@pytest.mark.parametrize(
    ("path", "queries"),
    [("deploy/grafana.json", ".+"), ("docs/serving/monitoring.md", "```promql(.*?)```")],
)
def test_queries_name_only_series_that_a_server_exports(path, queries):
    named = set(re.findall(r"vllm:\w+", "".join(find(queries, path))))
    assert named
    assert named - exported_series() == set()


def test_the_dashboard_plots_each_of_volleys_metrics():
    panels = json.loads((ROOT / "deploy/grafana.json").read_text())["panels"]
    queries = " ".join(target["expr"] for panel in panels for target in panel["targets"])
    assert [name for name in (*transport.GAUGES, *transport.COUNTERS) if name not in queries] == []


@pytest.mark.parametrize(
    ("backend", "path", "before_release"),
    [
        ("cpu", "deploy/Dockerfile.cpu", "ARG VLLM="),
        ("cuda", "deploy/Dockerfile.cuda", "vllm-openai:v"),
        ("ascend", "deploy/Dockerfile.ascend", "vllm-ascend:v"),
        ("ascend", ".github/workflows/ascend.yml", "vLLM "),
        ("cpu", MANUAL, "vllm=="),
        ("cuda", MANUAL, "vllm-openai:v"),
        ("ascend", MANUAL, "vllm-ascend:v"),
    ],
)
def test_each_backend_gets_the_newest_vllm_that_it_supports(backend, path, before_release):
    assert set(find(before_release + r"(\d+\.\d+)", path)) == {SUPPORTED[backend][-1]}


def test_the_manual_offers_only_supported_releases():
    assert set(find(r"VLLM=(\d+\.\d+)", MANUAL)) <= set(KNOWN)


@pytest.mark.parametrize("backend", ["cpu", "cuda"])
def test_ci_runs_on_every_supported_release(backend):
    (matrix,) = find(r"vllm: (\[.*?\])", f".github/workflows/{backend}.yml")
    assert tuple(json.loads(matrix)) == SUPPORTED[backend]


def test_the_weekly_workflow_runs_tests_that_exist():
    for path, name in find(r"pytest (\S+\.py)(?:::(\w+))?", ".github/workflows/newest-vllm.yml"):
        find(rf"def {name}\(" if name else "def test_", path)
