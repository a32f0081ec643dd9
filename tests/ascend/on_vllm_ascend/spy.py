"""A worker extension that looks at the vendor's runner, and a connector."""

from dataclasses import replace
from unittest import mock

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
)
from vllm_ascend.compilation.updatable_graph import GraphUpdateTask

from tests.ascend.e2e.spy import NpuSpy


class VendorSpy(NpuSpy):
    def classes(self):
        """The modules of the worker, the runner and the first layer's attention."""
        backend = self.model_runner.attn_groups[0][0].backend
        return [it.__module__ for it in (type(self), type(self.model_runner), backend)]

    def miss_the_drafters_updates(self, is_missed):
        """Its graphs then attend with the lengths of their capture."""
        mock.patch.stopall()
        bind = GraphUpdateTask.bind

        def stale(task, params):
            return replace(task) if task.provider.is_draft_model else bind(task, params)

        if is_missed:
            mock.patch.object(GraphUpdateTask, "bind", stale).start()


class NothingStored(KVConnectorBase_V1):
    """The connector of a decode instance whose peer has computed nothing."""

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        return 0, False

    def build_connector_meta(self, scheduler_output):
        return KVConnectorMetadata()

    def _ignore(self, *args, **kwargs):
        pass

    start_load_kv = wait_for_layer_load = save_kv_layer = _ignore
    wait_for_save = update_state_after_alloc = _ignore
