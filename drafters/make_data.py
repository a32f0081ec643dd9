"""Writes the training file of the shipped drafter. Its model card names the sources.

python drafters/make_data.py GSM8K_TRAIN SEED_TASKS ALGORITHMS_FOLDER ARTICLES_FOLDER data.jsonl

Two cores cannot collect enough of the target's answers in an hour. So only some prompts are left
for `volley adapt` to put to the target, and the small model answers the rest itself: its masks then
learn what it would have drafted in sequence.
"""

import argparse
import ast
import json
import random
from pathlib import Path

TOPICS = """city transport, sleep, saving for retirement, renewable energy, the Roman Empire, jazz,
learning a language, remote work, vaccines, inflation, black holes, home cooking, a trip to Japan,
photography, chess, coral reefs, the printing press, machine learning, running a small shop, public
libraries, gardening, earthquakes, democracy, team sports, recycling, genetics, online privacy,
ancient Egypt, job interviews, volcanoes, electric cars, teaching children, stress, the water cycle,
poetry, space travel, farming, social media, architecture, probability, friendship, the Cold War"""
CHAT = (
    "Explain {} to a curious beginner.",
    "Write a short, lively blog post about {}.",
    "List five important facts about {}, and say why each matters.",
    "Write an email to a colleague that proposes a talk on {}.",
    "Tell a short story in which {} plays a part.",
    "Imagine that you are an expert on {}. What advice would you give me?",
    "What are common misunderstandings about {}? Discuss them.",
    "Compare two different views of {}, with examples.",
)
CODE = ("Finish the following function.\n\n{}", "Implement this in Python:\n\n{}", "{}")
SUMMARY = ("Summarize this article.\n\n{}", "{}\n\nGive a summary.", "Write a summary of: {}")


def records(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def chat(seed_tasks: Path) -> list[str]:
    tasks = [
        f"{task['instruction']}\n\n{task['instances'][0]['input']}".strip()
        for task in records(seed_tasks)
        if not task["is_classification"]
    ]
    topics = " ".join(TOPICS.split()).split(", ")
    return [task for task in tasks if len(task) < 500] + [f.format(t) for f in CHAT for t in topics]


def code(folder: Path, rng: random.Random) -> list[str]:
    """Signatures with their docstrings."""
    prompts = []
    for path in sorted(folder.rglob("*.py")):
        source = path.read_text()
        try:
            nodes = ast.parse(source).body
        except SyntaxError:
            continue
        for node in nodes:
            if isinstance(node, ast.FunctionDef) and len(ast.get_docstring(node) or "") > 60:
                head = "\n".join(source.split("\n")[node.lineno - 1 : node.body[0].end_lineno])
                if len(head) < 380:
                    prompts.append(rng.choice(CODE).format(head))
    return prompts


def summaries(folder: Path, rng: random.Random) -> list[str]:
    """The opening sentences of each article."""
    prompts = []
    for path in sorted(folder.rglob("*-adv.txt")):
        text = " ".join(path.read_text("utf-8-sig", errors="ignore").split())
        prompts.append(rng.choice(SUMMARY).format(text[: text.rfind(". ", 0, 1000) + 1]))
    return prompts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in ("gsm8k", "seed_tasks", "algorithms", "articles", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args()

    rng = random.Random(0)
    for_target, for_drafter = [], []
    for prompts, num_for_target, num_for_drafter in (
        ([record["question"] for record in records(args.gsm8k)], 80, 240),
        (code(args.algorithms, rng), 65, 270),
        (chat(args.seed_tasks), 90, 340),
        (summaries(args.articles, rng), 35, 150),
    ):
        chosen = rng.sample(prompts, num_for_target + num_for_drafter)
        for_target += chosen[:num_for_target]
        for_drafter += chosen[num_for_target:]

    from vllm import LLM, SamplingParams

    results = LLM(args.model, max_model_len=1024, max_num_seqs=64).chat(
        [[{"role": "user", "content": prompt}] for prompt in for_drafter],
        SamplingParams(temperature=0.3, max_tokens=128, seed=0),
    )
    lines = [{"prompt": prompt} for prompt in for_target] + [
        {"prompt": prompt, "completion": result.outputs[0].text}
        for prompt, result in zip(for_drafter, results, strict=True)
    ]
    rng.shuffle(lines)
    args.out.write_text("".join(json.dumps(line) + "\n" for line in lines))


if __name__ == "__main__":
    main()
