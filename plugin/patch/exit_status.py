"""Makes a server whose engine has died exit with a failure, so that a supervisor restarts it."""

import functools
import threading
from typing import Any

from .base import OWN_PLATFORMS, Patch

DIED = "The engine has died. The log above has the cause."


def _after_serving(server: Any) -> Any:
    serve = server.serve

    @functools.wraps(serve)
    async def serve_or_fail(self: Any, sockets: Any = None) -> None:
        # A signal cancels this call, so it returns only if the server has stopped itself.
        await serve(self, sockets)
        engine = getattr(self.config.app.state, "engine_client", None)
        if engine is not None and engine.errored:
            raise RuntimeError(DIED)

    server.serve = serve_or_fail
    return server


def _after_watching_engines(monitor: Any) -> Any:
    @functools.wraps(monitor)
    def monitor_engine_liveness(self: Any) -> None:
        monitor(self)
        # Only a headless server watches in its main thread. The others act on a death themselves.
        if self.failed_proc_name and threading.current_thread() is threading.main_thread():
            raise SystemExit(DIED)

    return monitor_engine_liveness


def _after_watching_workers(monitor: Any) -> Any:
    @functools.wraps(monitor)
    def start_worker_monitor(self: Any, inline: bool = False) -> None:
        monitor(self, inline)
        if inline and self.is_failed:
            raise SystemExit(DIED)

    return start_worker_monitor


def _patch(name: str, target: str, parameters: tuple[str, ...] | None, replace: Any) -> Patch:
    return Patch(
        name=f"exit_status.{name}",
        target=target,
        parameters=parameters,
        backends=OWN_PLATFORMS,
        why="vLLM logs the death and returns, so the process exits with 0.",
        remove_when="It exits with another status.",
        replace=replace,
        process="server",
    )


SERVER = _patch(
    "server",
    "vllm.entrypoints.launchers.launcher:NoSignalServer",
    None,
    _after_serving,
)
HEADLESS_ENGINES = _patch(
    "headless_engines",
    "vllm.v1.engine.utils:CoreEngineProcManager.monitor_engine_liveness",
    ("self",),
    _after_watching_engines,
)
HEADLESS_WORKERS = _patch(
    "headless_workers",
    "vllm.v1.executor.multiproc_executor:MultiprocExecutor.start_worker_monitor",
    ("self", "inline"),
    _after_watching_workers,
)
