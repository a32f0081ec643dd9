"""Heads that the speculators library builds, saves and runs. None of their code is ours."""

import sys
from unittest import mock

import pytest
import torch
from transformers import AutoConfig

from tests.heads import MASK, layer_config
from tests.models import TINY_VOCAB


def _library():
    sys.modules.setdefault("speculators.train.data", mock.Mock())  # It needs `datasets`.
    return pytest.importorskip("speculators", reason="`make setup` installs it")


class Head:
    """kind: the start of the name of the library's class. settings: its training arguments."""

    def __init__(self, kind, target, layers, draft_vocab_size=TINY_VOCAB, **settings):
        torch.manual_seed(1)
        self.vocabulary = torch.randperm(TINY_VOCAB)[:draft_vocab_size].sort().values
        self.model = (
            getattr(_library(), f"{kind}DraftModel")
            .from_training_args(
                AutoConfig.for_model(**layer_config("qwen3", 2) | layers),
                t2d=torch.isin(torch.arange(TINY_VOCAB), self.vocabulary),
                d2t=self.vocabulary - torch.arange(draft_vocab_size),
                verifier_name_or_path=target,
                draft_vocab_size=draft_vocab_size,
                draft_attn_impl="eager",
                mask_token_id=MASK,
                **settings,
            )
            .eval()
        )
        for name, weight in self.model.named_parameters():  # Many start at zero or one.
            if "embed_tokens" not in name and "lm_head" not in name:
                weight.data += 0.1 * torch.randn_like(weight)

    def save(self, folder):
        self.model.save_pretrained(folder)
        return str(folder)

    def features(self, target, tokens):
        states = target(tokens, output_hidden_states=True).hidden_states
        return torch.cat([states[layer] for layer in self.model.target_layer_ids], dim=2)

    def run(self, **inputs):
        """The logits of each call that its training pass makes of its output layer."""
        logits = []
        with (
            self.model.lm_head.register_forward_hook(lambda *call: logits.append(call[2][0])),
            mock.patch(f"{type(self.model).__module__}.compute_metrics", return_value=(0, {})),
        ):
            self.model(document_ids=torch.zeros_like(inputs["input_ids"]), **inputs)
        return logits


class Eagle3(Head):
    def __call__(self, target, text, count):
        """As in `wrapped_heads`."""
        features = self.features(target, text[:, :-1])
        steps = self.run(hidden_states=features, input_ids=text[:, 1:], ttt_steps=count)
        logits = torch.full((1, count, TINY_VOCAB), -torch.inf)
        logits[..., self.vocabulary] = torch.stack([step[-count - 1] for step in steps])
        return logits


class PEagle(Head):
    @torch.no_grad()
    def drafts(self, target, context, count):
        text, length = torch.tensor([context + [0] * count]), len(context) - 1
        features = self.features(target, text[:, :-1])
        # In place of a random sample of chains of masks, the one from the context's end.
        rows = torch.arange(length + count - 1)
        anchors = rows.clamp(max=length - 1)
        sample = "speculators.models.peagle.core.generate_cod_sample_indices"
        with mock.patch(sample, return_value=(anchors, rows - anchors)):
            (logits,) = self.run(
                hidden_states=features,
                input_ids=text[:, 1:],
                verifier_last_hidden_states=features[..., : self.model.hidden_size],
            )
        return self.vocabulary[logits[-count:].argmax(-1)].tolist()


class DFlash(Head):
    """DFlash 2 and DSpark too."""

    @torch.no_grad()
    def drafts(self, target, context, count):
        model = self.model
        text = torch.tensor([context + [0] * model.block_size])
        features, is_anchor = self.features(target, text), torch.zeros_like(text)
        is_anchor[0, len(context) - 1] = 1
        unused = features[..., : model.hidden_size]
        hidden, logits, *_ = model._backbone_forward(
            features, text, is_anchor, unused, torch.zeros_like(text), max_anchors=1
        )
        first, tokens = int(not model.config.sample_from_anchor), context[-1:]
        for row in range(first, first + count):
            scores, candidates, previous = logits[0, row], self.vocabulary, torch.tensor(tokens[-1])
            if hasattr(model, "candidate_selector"):
                candidates, scores = model.candidate_selector.select(
                    scores, hidden[0, row], previous
                )
            elif hasattr(model, "markov_head"):
                scores = (
                    scores
                    + model.markov_head.block_bias(
                        prev_token_ids=torch.tensor([tokens]),
                        hidden_states=hidden[:, first : row + 1],
                    )[0, -1]
                )
            tokens.append(int(candidates[scores.argmax()]))
        return tokens[1:]
