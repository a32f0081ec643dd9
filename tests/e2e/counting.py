"""A language in which two tokens decide all that follow, and tiny models that learn it."""

import copy
import functools
from pathlib import Path

import torch
import torch.nn.functional as F
from transformers import AutoConfig, AutoModelForCausalLM

from tests import heads, wrapped_heads
from tests.cache import cached
from tests.models import GLM, ON_CPU, TINY

K = 8
LENGTH = 48
# A text counts up or down round these tokens, so the newest token alone does not tell the next.
FIRST, PERIOD = 10, 13


def texts(count, length=LENGTH + K):
    starts, steps = torch.randint(PERIOD, (count, 1)), 2 * torch.randint(2, (count, 1)) - 1
    return FIRST + (starts + steps * torch.arange(length)) % PERIOD


def train(name, model, logits_and_labels, steps):
    def fill(folder):
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            _optimise(model, logits_and_labels, steps)
        torch.save(list(model.parameters()), folder / "weights.pt")

    sources = Path(heads.__file__), Path(wrapped_heads.__file__)
    file = cached(f"trained-{name}", fill, *sources, TINY, GLM) / "weights.pt"
    for weight, trained in zip(model.parameters(), torch.load(file), strict=True):
        weight.data = trained.data
    return model


def _optimise(model, logits_and_labels, steps):
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=steps)
    for _ in range(steps):
        logits, labels = logits_and_labels(texts(16), int(torch.randint(3, LENGTH, ())))
        F.cross_entropy(logits.flatten(0, 1), labels.flatten()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()


def language_model(**config):
    torch.manual_seed(0)
    family = "llama" if ON_CPU else "qwen3"
    config = TINY | {"model_type": family, "initializer_range": 0.05} | config
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(**config))


@functools.cache
def speaker(with_experts=False):
    model = language_model(**GLM if with_experts else {})
    return (
        train(
            f"speaker-{with_experts}",
            model,
            lambda text, _: (model(text[:, :-1]).logits[:, 1:], text[:, 2:]),
            120,
        )
        .eval()
        .requires_grad_(False)
    )


def sequential(folder, target):
    target.save_pretrained(folder)
    return str(folder)


def pard(folder, target=None):
    model = language_model(num_hidden_layers=8, pard_token=heads.MASK, spd_type="pard")

    def logits_and_labels(text, known):
        masked = F.pad(text[:, :known], (0, K - 1), value=heads.MASK)
        return model(masked).logits[:, -K:], text[:, known : known + K]

    train("pard", model, logits_and_labels, 400).save_pretrained(folder)
    return str(folder)


def with_projection(pard_folder):
    """Makes PARD-2 of it. The projection is untrained, and so is kept small."""
    return heads.Pard2(layers=[-1], bias=False, scale=0.002).add_to(pard_folder)


def p_eagle(folder, target):
    head = heads.PEagle(num_layers=4)

    def logits_and_labels(text, known):
        return head(target, text[:, :known], K)[:, -K:], text[:, known : known + K]

    train("p_eagle", head, logits_and_labels, 500)
    return heads.save(folder, *head.checkpoint())


def mlp(folder, target):
    head = heads.Mlp(n_predict=K)

    def logits_and_labels(text, known):
        with torch.no_grad():
            state, logits = target.model(text[:, : known - 1])[0][:, -1], []
        for index in range(K):
            state, row = head.stage(index, state, text[:, known - 1 + index])
            logits.append(row)
        return torch.stack(logits, 1), text[:, known : known + K]

    train("mlp", head, logits_and_labels, 300)
    return heads.save(folder, *head.checkpoint())


@functools.cache
def _trained_head(kind):
    target = speaker(kind.startswith("mtp"))
    head = {
        "eagle": wrapped_heads.Eagle,
        "eagle3": wrapped_heads.Eagle3,
        "mtp": lambda: wrapped_heads.Mtp(target),
        "mtp_modules": lambda: wrapped_heads.Mtp(target, num_modules=3),
        "dflash": lambda: wrapped_heads.DFlash(1 + K),
    }[kind]()
    count = K if kind == "dflash" else 3

    def logits_and_labels(text, known):
        return head(target, text[:, : known + count], count), text[:, known : known + count]

    return train(kind, head, logits_and_labels, 300 if kind == "dflash" else 100)


def with_synonyms(model):
    """Each token gets another that means the same, and is said less often. Sampling then varies."""
    model, words = copy.deepcopy(model), slice(FIRST, FIRST + PERIOD)
    synonyms = slice(words.stop, words.stop + PERIOD)
    model.model.embed_tokens.weight[synonyms] = model.model.embed_tokens.weight[words]
    model.lm_head.weight[synonyms] = 0.85 * model.lm_head.weight[words]
    return model


# Each takes a folder and the trained target, and returns the path of a drafter that it has trained.
DRAFTERS = {
    "sequential": sequential,
    "pard": pard,
    "pard2": lambda folder, target: with_projection(pard(folder)),
    "p_eagle": p_eagle,
    "mlp": mlp,
    "n_gram": lambda folder, target: None,
    "suffix": lambda folder, target: "suffix",
}
HEADS = "eagle", "eagle3", "mtp", "mtp_modules", "dflash", "dflash2", "dspark"


def make(kind, folder):
    """Saves a target and a drafter of any kind. Returns the target, and the speculative config."""
    target, drafter = Path(folder, "target"), Path(folder, "drafter")
    model, spec = speaker(kind.startswith("mtp")), {"method": "volley"}
    if kind in DRAFTERS:
        model.save_pretrained(target)
        return str(target), spec | {"model": DRAFTERS[kind](drafter, model)}
    model = with_synonyms(model)
    model.save_pretrained(target)
    if kind.startswith("mtp"):
        spec["model"] = _trained_head(kind).add_to(target, model)
    elif kind.startswith("eagle"):
        spec["model"] = _trained_head(kind).save(drafter)
    else:
        spec["model"] = _trained_head("dflash").save(drafter, kind)
    return str(target), spec | {"speculator_options": {"adaptive": True}}


def prompts_and_answers():
    torch.manual_seed(1)
    cut = [(text, 4 + i % 12) for i, text in enumerate(texts(24).tolist())]
    return [text[:known] for text, known in cut], [text[known : known + 28] for text, known in cut]
