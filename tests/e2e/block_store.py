"""A KV connector that keeps whole blocks, of every layer, in the memory of a one-process engine."""

import dataclasses

from vllm.distributed.kv_transfer.kv_connector.v1 import base

CONFIG = {
    "kv_connector": "BlockStore",
    "kv_connector_module_path": __name__,
    "kv_role": "kv_both",
}
# It saves and loads this much of a prompt, in blocks of 16.
NUM_TOKENS = 32


@dataclasses.dataclass
class Moves(base.KVConnectorMetadata):
    # Each is a prompt's first tokens, their blocks, and whether to load them.
    moves: list


class BlockStore(base.KVConnectorBase_V1):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.saved, self.moves = {}, []

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        return NUM_TOKENS * (tuple(request.prompt_token_ids[:NUM_TOKENS]) in self.saved), False

    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        key = tuple(request.prompt_token_ids[:NUM_TOKENS])
        self.saved[key] = None
        self.moves.append((key, blocks.get_block_ids()[0][: NUM_TOKENS // 16], num_external_tokens))

    def build_connector_meta(self, scheduler_output):
        moves, self.moves = self.moves, []
        return Moves(moves)

    def register_kv_caches(self, kv_caches):
        self.caches = list(kv_caches.values())

    def start_load_kv(self, forward_context, **kwargs):
        for key, blocks, is_load in self._get_connector_metadata().moves:
            for cache, saved in zip(self.caches, self.saved[key] if is_load else (), strict=False):
                cache[blocks] = saved

    def wait_for_save(self):
        for key, blocks, is_load in self._get_connector_metadata().moves:
            if not is_load:
                self.saved[key] = [cache[blocks] for cache in self.caches]

    def wait_for_layer_load(self, layer_name):
        """All is loaded before the step."""

    def save_kv_layer(self, *args, **kwargs):
        """All is saved after the step."""
