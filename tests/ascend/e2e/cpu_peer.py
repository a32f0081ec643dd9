"""The CPU backend, in a process of its own, as the judge of the NPU's tokens."""

import contextlib
import json
import os
import subprocess
import sys

from tests.kernels.builds import ROOT
from tests.models import TINY_VOCAB

# In float16 the NPU may take a token that is this close to the best. bfloat16 has 3 bits fewer.
NEAR_TIE = 0.03


@contextlib.contextmanager
def started():
    """Yields a function that checks greedy answers."""
    variables = {"VOLLEY_BACKEND": "cpu", "PYTHONPATH": "", "VLLM_LOGGING_LEVEL": "ERROR"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [sys.executable, "-m", __name__]
    with subprocess.Popen(command, cwd=ROOT, env=os.environ | variables, **pipes) as peer:

        def check(model, prompts, answers, in_bfloat16=False):
            print(json.dumps([model, prompts, answers]), file=peer.stdin, flush=True)
            gaps = json.loads(next(line for line in peer.stdout if line.startswith("[")))
            assert len(gaps) == sum(map(len, answers)) > 0
            assert max(gaps) < NEAR_TIE * (8 if in_bfloat16 else 1), gaps
            assert gaps.count(0) > (0.85 if in_bfloat16 else 0.95) * len(gaps), gaps

        yield check


def _serve():
    """Answers each line with how far each token's log-probability is below the best."""
    from tests.e2e.conftest import start_engines_quickly
    from tests.e2e.engines import generate, greedy, tiny_engine

    start_engines_quickly()
    with contextlib.ExitStack() as stack:
        engines, settings = {}, {"max_logprobs": TINY_VOCAB, "language_model_only": True}
        for model, prompts, answers in map(json.loads, sys.stdin):
            if model not in engines:
                stack.close()  # Each takes memory, and tests of one model come together.
                engines.clear()
                engines[model] = stack.enter_context(tiny_engine(model, **settings))
            texts = [(prompt + answer) for prompt, answer in zip(prompts, answers, strict=True)]
            # The last token is scored as a sample, so that a text may fill the context.
            scoring = greedy(1, prompt_logprobs=1, logprobs=TINY_VOCAB)
            results = generate(engines[model], [text[:-1] for text in texts], scoring)
            gaps = []
            for result, answer in zip(results, answers, strict=True):
                scores = [*result.prompt_logprobs, *result.outputs[0].logprobs][-len(answer) :]
                for token, score in zip(answer, scores, strict=True):
                    gaps.append(max(it.logprob for it in score.values()) - score[token].logprob)
            print(json.dumps(gaps), flush=True)


if __name__ == "__main__":
    _serve()
