"""Which KV connector a config gets. Those that vLLM ships need CUDA, but for its example."""

from typing import Any

from ...runtime import logger

NAME, FOLDER = "FolderConnector", "shared_storage_path"
MODULE = f"{__package__}.folder_connector"


def choose(transfer: Any) -> None:
    """transfer: a `KVTransferConfig`."""
    if transfer.kv_connector_module_path or transfer.kv_connector not in (NAME, "ExampleConnector"):
        return
    if transfer.kv_connector != NAME:
        logger.info(
            "%s stands in for ExampleConnector, which saves a chunked prompt before it is "
            "computed, and confuses adapters.",
            NAME,
        )
    transfer.kv_connector, transfer.kv_connector_module_path = NAME, MODULE
    transfer.kv_load_failure_policy = "recompute"  # Its files may be deleted at any time.
