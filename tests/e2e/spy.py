"""A worker extension that records each draft step, and can steer it."""

import random
from unittest import mock

import torch
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from vllm_volley.backends.cpu.attention import BatchBuilder


class DraftSpy:
    def watch_drafts(self, texts=(), all_right=False):
        """Records the drafts. With `texts`, it then swaps them for a random number of right ones.

        That way even an untrained drafter sees every number of tokens accepted.
        """
        proposer, states = self.model_runner.speculator, self.model_runner.req_states
        propose, self.draft_steps, rng = type(proposer).propose, [], random.Random(0)
        drafter = getattr(proposer, "model", None) or torch.nn.Identity()

        def watched(batch, *args, num_speculative_tokens, **kwargs):
            with (
                mock.patch.object(drafter, "forward", wraps=drafter.forward) as model,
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
                    steered = text[length:][: len(row)]
                    num_right = len(row) if all_right else rng.randint(0, len(row))
                    steered[num_right:] = [token ^ 1 for token in steered[num_right:]]
                    row[: len(steered)] = torch.tensor(steered)
            if num_speculative_tokens:
                self.draft_steps.append((model.call_count, build.call_count, guesses))
            return drafts

        proposer.propose = watched

    def watched_drafts(self):
        """For each step: its passes, its attention updates, and each (context, drafts)."""
        return self.draft_steps

    def stop_watching(self):
        vars(self.model_runner.speculator).pop("propose", None)

    def spoil_drafter(self, fault):
        """Until it is called again."""
        mock.patch.stopall()
        model = self.model_runner.speculator.model
        if fault == "ids":
            junk = torch.tensor([10**9, -1, 40, -77, 2**40])
            mock.patch(
                "vllm_volley.spec_decode.sampling.gumbel_sample",
                lambda logits, *_, **__: junk[torch.randint(5, logits.shape[:1])],
            ).start()
        elif fault is not None:  # It starts in the embedding, and so reaches the KV cache.
            kinds = torch.nn.Embedding, VocabParallelEmbedding
            for table in (layer for layer in model.modules() if isinstance(layer, kinds)):
                spoilt = torch.nn.Parameter(torch.full_like(table.weight, float(fault)), False)
                mock.patch.dict(table._parameters, weight=spoilt).start()

    def bias_towards_drafts(self, amount):
        """Adds to the target's logit for each draft, until it is called again."""
        rule = self.model_runner.rejection_sampler

        def verify(logits, draft_logits, inputs, *args):
            logits[torch.arange(len(logits) - 1), inputs[1:]] += amount
            return type(rule)._verify(rule, logits, draft_logits, inputs, *args)

        rule._verify = verify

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
