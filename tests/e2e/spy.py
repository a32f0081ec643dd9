"""A worker extension that records each draft step."""

from unittest import mock

from vllm_volley.backends.cpu.attention import BatchBuilder


class DraftSpy:
    def watch_drafts(self):
        proposer, states = self.model_runner.speculator, self.model_runner.req_states
        propose, self.draft_steps = type(proposer).propose, []

        def watched(batch, *args, num_speculative_tokens, **kwargs):
            with (
                mock.patch.object(proposer.model, "forward", wraps=proposer.model.forward) as model,
                mock.patch.object(
                    BatchBuilder, "build", autospec=True, side_effect=BatchBuilder.build
                ) as build,
            ):
                drafts = propose(
                    proposer, batch, *args, num_speculative_tokens=num_speculative_tokens, **kwargs
                )
            guesses = [
                (states.all_token_ids.gpu[state, :length].tolist(), row.tolist())
                for state, row in zip(batch.idx_mapping, drafts, strict=True)
                if (length := states.total_len.gpu[state]) > states.prefill_len.gpu[state]
            ]
            if num_speculative_tokens:
                self.draft_steps.append((model.call_count, build.call_count, guesses))
            return drafts

        proposer.propose = watched

    def watched_drafts(self):
        """For each step: its passes, its attention updates, and each (context, drafts)."""
        return self.draft_steps

    def draft_block_sizes(self):
        return list(self.model_runner.speculator.block_sizes().values())

    def weight_dtypes(self):
        return [
            str(model.lm_head.quant_method.packed.weights.dtype)
            for model in (self.get_model(), self.get_draft_model())
        ]
