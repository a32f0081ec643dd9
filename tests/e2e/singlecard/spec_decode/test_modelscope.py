"""Models named by ModelScope ids, through its real SDK. Local folders stand in for its hub."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cache import cached
from tests.e2e import counting
from tests.e2e.engines import cpu_only
from tests.kernels.builds import python

# The last release that raises its own error for a missing file.
SDK = "modelscope==1.40.2", "modelscope-hub==0.5.1"
PROGRAM = """
import json, sys
from pathlib import Path
from unittest import mock

from modelscope.hub.errors import NotExistError

hub, spec, prompt = Path(sys.argv[1]), *map(json.loads, sys.argv[2:])

def snapshot(model_id=None, *args, repo_id=None, **kwargs):
    return str(hub / (model_id or repo_id))

def download(model_id, file_path, **kwargs):
    if not (hub / model_id / file_path).exists():
        raise NotExistError(file_path)
    return str(hub / model_id / file_path)

def files(self, model_id, **kwargs):
    return [{"Path": it.name} for it in (hub / model_id).iterdir()]

for name, stand_in in {
    "requests.Session.send": mock.Mock(side_effect=SystemExit("It sent a request.")),
    "httpx.Client.send": mock.Mock(side_effect=SystemExit("It sent a request.")),
    "modelscope.hub.snapshot_download.snapshot_download": snapshot,
    "modelscope.hub.file_download.model_file_download": download,
    "modelscope.hub.api.HubApi.get_model_files": files,
    "modelscope.hub.api.HubApi.login": mock.Mock(),
}.items():
    mock.patch(name, stand_in).start()

from tests.e2e.engines import generate, greedy, tiny_engine, tokens_of
from tests.e2e.trained_heads import drafts

with tiny_engine("team/target", speculative_config=spec) as llm:
    (text,) = tokens_of(generate(llm, [prompt], greedy(20)))
    print(json.dumps([text, drafts(llm).tolist()]))
"""


def install(folder):
    uv = Path(sys.executable).with_name("uv")
    command = [uv, "pip", "install", "--quiet", "--no-deps", "--python", sys.executable]
    subprocess.run([*command, "--target", folder, *SDK], check=True)


@cpu_only
@pytest.mark.long
@pytest.mark.parametrize("kind", ["dflash", "pard"])
def test_a_target_and_a_drafter_load_by_their_ids(kind, tmp_path):
    _, spec = counting.make(kind, tmp_path / "team")
    spec |= {"model": "team/drafter", "speculator_options": {"adaptive": False}}
    (prompt, *_), (answer, *_) = counting.prompts_and_answers()
    result = python(
        PROGRAM,
        tmp_path,
        *map(json.dumps, (spec, prompt)),
        PYTHONPATH=os.pathsep.join(map(str, [cached("modelscope", install, SDK), *sys.path])),
        MODELSCOPE_CACHE=str(tmp_path / "cache"),
        VLLM_USE_MODELSCOPE="1",
        VLLM_ENABLE_V1_MULTIPROCESSING="0",
    )
    assert result.returncode == 0, result.stderr[-4000:]
    (line,) = (it for it in result.stdout.splitlines() if it.startswith("[["))
    text, (accepted, verified) = json.loads(line)
    assert text == answer[:20]
    assert accepted > 0.7 * verified > 0
