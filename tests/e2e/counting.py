"""A language in which two tokens decide all that follow, and tiny models that learn it."""

import torch
import torch.nn.functional as F
from transformers import AutoConfig, AutoModelForCausalLM

from tests.models import TINY

K = 8
LENGTH = 48
# A text counts up or down round these tokens, so the newest token alone does not tell the next.
FIRST, PERIOD = 10, 13


def texts(count):
    starts, steps = torch.randint(PERIOD, (count, 1)), 2 * torch.randint(2, (count, 1)) - 1
    return FIRST + (starts + steps * torch.arange(LENGTH + K)) % PERIOD


def train(model, logits_and_labels, steps):
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=steps)
    for _ in range(steps):
        logits, labels = logits_and_labels(texts(16), int(torch.randint(3, LENGTH, ())))
        F.cross_entropy(logits.flatten(0, 1), labels.flatten()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return model


def llama(**config):
    torch.manual_seed(0)
    config = AutoConfig.for_model("llama", **TINY | {"initializer_range": 0.05} | config)
    return AutoModelForCausalLM.from_config(config)


def speaker():
    model = llama()
    return train(
        model, lambda text, _: (model(text[:, :-1]).logits[:, 1:], text[:, 2:]), 120
    ).eval()


def prompts_and_answers():
    torch.manual_seed(1)
    cut = [(text, 4 + i % 12) for i, text in enumerate(texts(24).tolist())]
    return [text[:known] for text, known in cut], [text[known : known + 28] for text, known in cut]
