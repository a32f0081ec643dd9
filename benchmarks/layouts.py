"""Scores a mixture of experts on GSM8K in each parallel layout, with lm_eval against `vllm serve`.

    python benchmarks/layouts.py TEST.jsonl TRAIN.jsonl [--lm-eval PATH] [--limit N]

Each line has a GSM8K "question" and "answer". Every problem gets the first lines of TRAIN as its
examples, so the prefix cache holds them. `pip install 'lm_eval[api]'` supplies lm_eval.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

from server import Server

EP = "--enable-expert-parallel"
LAYOUTS = {
    "DP1 TP1": "",
    "DP1 TP2": "-tp 2",
    "DP2 TP1": "-dp 2",
    "DP2 TP2": "-dp 2 -tp 2",
    "DP2 TP1 EP": f"-dp 2 {EP}",
    "DP2 TP2 EP": f"-dp 2 -tp 2 {EP}",
}


def task(test: Path, train: Path, shots: int) -> dict[str, object]:
    files = {"test": str(test.resolve()), "train": str(train.resolve())}
    last_number = {"function": "regex", "regex_pattern": r"(-?\d[\d,]*)", "group_select": -1}
    return {
        "task": "gsm8k_local",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": files},
        "test_split": "test",
        "fewshot_split": "train",
        "fewshot_config": {"sampler": "first_n"},
        "num_fewshot": shots,
        "output_type": "generate_until",
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_target": "{{answer}}",
        "generation_kwargs": {"until": ["Question:"], "temperature": 0, "max_gen_toks": 256},
        "filter_list": [{"name": "last", "filter": [last_number, {"function": "take_first"}]}],
        "metric_list": [
            {
                "metric": "exact_match",
                "aggregation": "mean",
                "higher_is_better": True,
                "regexes_to_ignore": [",", "(?s).*#### "],
            }
        ],
    }


def score(args: argparse.Namespace, url: str) -> tuple[float, float, int]:
    """The share of right answers, its standard error, and the number of problems."""
    client = f"model={args.model},base_url={url}/v1/completions,num_concurrent=5,timeout=3600"
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "task.yaml").write_text(json.dumps(task(args.test, args.train, args.shots)))
        command = [args.lm_eval, "--model", "local-completions", "--model_args", client]
        command += ["--include_path", folder, "--tasks", "gsm8k_local", "--output_path", folder]
        command += ["--limit", str(args.limit)] if args.limit else []
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        report = json.loads(next(Path(folder).rglob("results_*.json")).read_text())
    result, count = report["results"]["gsm8k_local"], report["n-samples"]["gsm8k_local"]
    return result["exact_match,last"], result["exact_match_stderr,last"], count["effective"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("test", type=Path)
    parser.add_argument("train", type=Path)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--speculative-config", type=json.loads)
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    parser.add_argument("--shots", type=int, default=5)
    parser.add_argument("--limit", type=int, help="use only the first problems")
    parser.add_argument("--lm-eval", default="lm_eval", help="the program, if not on the PATH")
    args = parser.parse_args()

    for name in args.layouts:
        flags = f"--max-model-len 2048 --max-num-seqs 5 {LAYOUTS[name]}".split()
        server = Server(args.model, args.speculative_config, *flags)
        try:
            server.wait()
            right, error, count = score(args, server.url)
        finally:
            server.close()
        print(f"{name:<12}{right:.0%} ± {error:.0%} of {count}", flush=True)


if __name__ == "__main__":
    main()
