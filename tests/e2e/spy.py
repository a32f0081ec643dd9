"""A worker extension that records each draft step, and can steer it."""

import contextlib
import inspect
import itertools
import random
from copy import deepcopy
from unittest import mock

import torch
from vllm.model_executor.layers.linear import RowParallelLinear
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager
from vllm.v1.worker.gpu.warmup import warmup_kernels
from vllm.v1.worker.utils import AttentionGroup

from tests.e2e import graphs


@contextlib.contextmanager
def counted(kind, method):
    calls = mock.Mock(side_effect=getattr(kind, method))
    # A function binds `self`. Asking for that by autospec would take longer than the step.
    with mock.patch.object(kind, method, lambda *args, **kwargs: calls(*args, **kwargs)):
        yield calls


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
                counted(AttentionGroup, "build_metadata") as build,
                counted(CudaGraphManager, "run_fullgraph") as replay,
            ):
                drafts = propose(
                    proposer, batch, *args, num_speculative_tokens=num_speculative_tokens, **kwargs
                ).clone()
            guesses = []
            for name, state, row in zip(batch.req_ids, batch.idx_mapping, drafts, strict=True):
                # The drafts past a request's own K are never verified.
                k = min(proposer.plan.lengths.get(name, len(row)), num_speculative_tokens)
                if (length := int(states.total_len.gpu[state])) > states.prefill_len.gpu[state]:
                    context = states.all_token_ids.gpu[state, :length].tolist()
                    guesses.append((context, [token for token in row[:k].tolist() if token >= 0]))
                    text = next((text for text in texts if text[:length] == context), [])
                    steered = text[length:][: len(row)]
                    num_right = len(row) if all_right else rng.randint(0, len(row))
                    steered[num_right:] = [token ^ 1 for token in steered[num_right:]]
                    row[: len(steered)] = torch.tensor(steered)
            if num_speculative_tokens:
                passes = max(model.call_count, replay.call_count)
                self.draft_steps.append((passes, build.call_count, guesses))
            return drafts

        proposer.propose = watched

    def watched_drafts(self):
        """For each step: its passes, its attention updates, and each (context, drafts)."""
        return self.draft_steps

    def stop_watching(self):
        vars(self.model_runner.speculator).pop("propose", None)

    def count_draft_rows(self):
        self.draft_rows = []
        self.get_draft_model().register_forward_pre_hook(
            lambda _, __, inputs: self.draft_rows.append(len(inputs["positions"])), with_kwargs=True
        )

    def counted_draft_rows(self):
        return sum(self.draft_rows)

    def imitate_a_gpu(self, emulated_kernels, joins_passes=True):
        graphs.imitate_a_gpu(self.model_runner.speculator, emulated_kernels, joins_passes)

    def rehearse_start_up(self):
        """The dummy runs that a GPU worker makes, and the CPU worker has no use for."""
        self.model_runner.profile_run()
        self.model_runner._dummy_run(20)
        warmup_kernels(self.model_runner, self.execute_model, self.sample_tokens)

    def count_work_and_forbid_syncs(self):
        proposer, self.work = self.model_runner.speculator, []
        on_sync = torch.cuda.set_sync_debug_mode if self.device.type == "cuda" else lambda _: None

        def watched(batch, *args, **kwargs):
            with graphs.counting_work(proposer) as counts:
                on_sync("error")
                drafts = type(proposer).propose(proposer, batch, *args, **kwargs)
                on_sync("default")
            step = {
                "k": kwargs["num_speculative_tokens"],
                "rows": batch.num_scheduled_tokens.tolist(),
                "has_prompt": batch.has_prefill,
                "catches_up": bool(proposer.plan.catch_up),
            }
            self.work.append(dict.fromkeys(("full", "piecewise", "updates"), 0) | counts | step)
            return drafts

        proposer.propose = watched

    def counted_work(self):
        """For each step, what `graphs.counting_work` counts, and the step's K and target tokens."""
        self.stop_watching()
        return self.work

    def spoil_drafter(self, fault):
        """Until it is called again."""
        mock.patch.stopall()
        kinds, model = (torch.nn.Embedding, VocabParallelEmbedding), self.get_draft_model()
        shared = {weight.data_ptr() for weight in self.get_model().parameters()}
        tables = [layer.weight.data for layer in model.modules() if isinstance(layer, kinds)]
        # A draft head that borrows the target's embedding has norms of its own.
        tables = [it for it in tables if it.data_ptr() not in shared] or [
            it.data for name, it in model.named_parameters() if name.endswith("norm.weight")
        ]
        for table, sound in zip(
            tables, vars(self).setdefault("sound", deepcopy(tables)), strict=True
        ):
            # NaN or inf starts in the embedding, and so reaches the KV cache.
            table[:] = sound if fault in (None, "ids") else float(fault)
        if fault == "ids":
            junk = torch.tensor([10**9, -1, 40, -77, 2**40])
            mock.patch(
                "vllm_volley.spec_decode.worker.sampling.gumbel_sample",
                lambda logits, *_, **__: junk[torch.randint(5, logits.shape[:1])],
            ).start()

    def spoil_the_second_ranks_drafter(self):
        if self.rank == 1:
            model = self.get_draft_model()
            logits = model.compute_logits
            model.compute_logits = lambda hidden: logits(hidden).roll(1, dims=1)

    def draft_shards(self):
        layers = self.get_draft_model().modules()
        return max((it.tp_size for it in layers if isinstance(it, RowParallelLinear)), default=1)

    def bias_towards_drafts(self, amount):
        """Adds to the target's logit for each draft, until it is called again."""
        rule = self.model_runner.rejection_sampler

        def verify(logits, draft_logits, inputs, *args):
            logits[torch.arange(len(logits) - 1), inputs[1:]] += amount
            return type(rule)._verify(rule, logits, draft_logits, inputs, *args)

        rule._verify = verify

    def read_rejections(self, reads):
        drafter = self.model_runner.speculator.drafter
        drafter.traits = drafter.traits._replace(is_synchronous=reads)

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
        drafts, passes = proposer.draft_attn_layer_names, getattr(proposer.drafter, "passes", None)
        return {
            "global": self.cache_config.block_size,
            "target": sorted(
                {
                    group.block_size
                    for group in runner.kv_cache_config.kv_cache_groups
                    if set(group.layer_names) - drafts
                }
            ),
            "draft": list(passes.block_sizes().values()) if passes else [],
            "draft kernels": sorted({layers[name].kv_cache.shape[2] for name in drafts}),
        }

    def use_the_global_block_size(self):
        passes = self.model_runner.speculator.drafter.passes
        wrong = dict.fromkeys(passes.block_sizes(), self.cache_config.block_size)
        passes.block_sizes = lambda: wrong

    def count_embeddings_for_the_head(self):
        drafter, self.num_embeddings = self.model_runner.speculator.drafter, 0
        draft = drafter.draft

        def counting(context, plan):
            self.num_embeddings += len(context.mm_inputs[0])
            return draft(context, plan)

        drafter.draft = counting

    def counted_embeddings(self):
        return self.num_embeddings

    def preempt_now_and_then(self, every=11):
        """The scheduler is in this process. It preempts as it does when it runs out of blocks."""
        callers = (it.frame.f_locals.get("self") for it in inspect.stack(0))
        scheduler = next(it.scheduler for it in callers if hasattr(it, "scheduler"))
        allocate, calls = scheduler.kv_cache_manager.allocate_slots, itertools.count(1)

        def allocate_slots(request, *args, **kwargs):
            is_full = request in scheduler.running[:-1] and next(calls) % every == 0
            return None if is_full else allocate(request, *args, **kwargs)

        scheduler.kv_cache_manager.allocate_slots = allocate_slots

    def make_copies_do_nothing(self, patch):
        """For one of the patches that call `batch_memcpy`, and no longer for any other."""
        mock.patch.stopall()
        mock.patch(f"vllm_volley.patch.{patch}.ops").start()

    def bits_a_weight(self):
        """For the target and the drafter: what the MLPs' and experts' last matrices take."""

        def bits(model):
            held = count = 0
            for name, layer in model.named_modules():
                if name.endswith("down_proj"):
                    product, size = layer.quant_method.product, layer.input_size * layer.output_size
                    tensors = layer.weight, *product.packed.tensors
                elif name.endswith("routed_experts"):
                    product = layer.quant_method.stacks["w2_weight"]
                    size = layer.w2_weight.shape[:2].numel() * layer.intermediate_size_per_partition
                    tensors = layer.w2_weight, *product.packed.tensors
                else:
                    continue
                order = product.packed.order
                held += sum(it.nbytes for it in tensors if it is not order)
                count += size
            return 8 * held / count

        return [it and bits(it) for it in (self.get_model(), self.get_draft_model())]

    def replays(self):
        """For the target and any drafter: how many passes are recorded, or why none is."""
        return [it.obstacle or len(it.recorded) for it in self.replaying]

    def head_formats(self):
        return [
            model.lm_head.quant_method.product.packed.weight_format
            for model in (self.get_model(), self.get_draft_model())
        ]
