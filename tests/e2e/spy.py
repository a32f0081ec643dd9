"""A worker extension that records each draft step, and can steer it."""

import random
from unittest import mock

import torch

from vllm_volley.backends.cpu.attention import BatchBuilder


class DraftSpy:
    def watch_drafts(self, texts=()):
        """Records the drafts. With `texts`, it then swaps them for a random number of right ones.

        That way even an untrained drafter sees every number of tokens accepted.
        """
        proposer, states = self.model_runner.speculator, self.model_runner.req_states
        propose, self.draft_steps, rng = type(proposer).propose, [], random.Random(0)

        def watched(batch, *args, num_speculative_tokens, **kwargs):
            with (
                mock.patch.object(proposer.model, "forward", wraps=proposer.model.forward) as model,
                mock.patch.object(
                    BatchBuilder, "build", autospec=True, side_effect=BatchBuilder.build
                ) as build,
            ):
                drafts = propose(
                    proposer, batch, *args, num_speculative_tokens=num_speculative_tokens, **kwargs
                ).clone()
            guesses = []
            for state, row in zip(batch.idx_mapping, drafts, strict=True):
                if (length := int(states.total_len.gpu[state])) > states.prefill_len.gpu[state]:
                    context = states.all_token_ids.gpu[state, :length].tolist()
                    guesses.append((context, row.tolist()))
                    text = next((text for text in texts if text[:length] == context), [])
                    steered, num_right = text[length:][: len(row)], rng.randint(0, len(row))
                    steered[num_right:] = [token ^ 1 for token in steered[num_right:]]
                    row[: len(steered)] = torch.tensor(steered)
            if num_speculative_tokens:
                self.draft_steps.append((model.call_count, build.call_count, guesses))
            return drafts

        proposer.propose = watched

    def watched_drafts(self):
        """For each step: its passes, its attention updates, and each (context, drafts)."""
        return self.draft_steps

    def read_rejections(self, reads):
        self.model_runner.speculator.reads_rejections = reads

    def overheat(self):
        """Takes temperature 2, the most that a request may ask for, to mean a million."""
        states = self.model_runner.sampler.sampling_states

        def add_request(index, params):
            params.temperature = 1e6 if params.temperature == 2 else params.temperature
            return type(states).add_request(states, index, params)

        states.add_request = add_request

    def block_sizes(self):
        """The global size, the target's, the drafter's, and those of the drafter's kernels."""
        runner, proposer = self.model_runner, self.model_runner.speculator
        layers = self.vllm_config.compilation_config.static_forward_context
        drafts = proposer.draft_attn_layer_names
        return {
            "global": self.cache_config.block_size,
            "target": sorted(
                {
                    group.block_size
                    for group in runner.kv_cache_config.kv_cache_groups
                    if set(group.layer_names) - drafts
                }
            ),
            "draft": list(proposer.block_sizes().values()),
            "draft kernels": sorted({layers[name].kv_cache.shape[2] for name in drafts}),
        }

    def use_the_global_block_size(self):
        proposer = self.model_runner.speculator
        wrong = dict.fromkeys(proposer.block_sizes(), self.cache_config.block_size)
        proposer.block_sizes = lambda: wrong

    def make_copies_do_nothing(self, patch):
        """For one of the patches that call `batch_memcpy`, and no longer for any other."""
        mock.patch.stopall()
        mock.patch(f"vllm_volley.patch.{patch}.ops").start()

    def weight_dtypes(self):
        return [
            str(model.lm_head.quant_method.packed.weights.dtype)
            for model in (self.get_model(), self.get_draft_model())
        ]
