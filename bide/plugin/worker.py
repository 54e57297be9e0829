"""The Temporal plugin: run bide's agents beside a worker, and let its client read what they write."""

from collections.abc import Awaitable, Callable, Iterable
from dataclasses import replace
from typing import Any, TypeVar

from temporalio.api.common.v1 import Payload
from temporalio.client import Client, ClientConfig
from temporalio.converter import DataConverter, PayloadCodec, StorageDriver, StorageDriverWorkflowInfo
from temporalio.plugin import SimplePlugin
from temporalio.worker import Worker, WorkerConfig, WorkflowRunner
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner

from bide.agents.agent import Agent
from bide.client.connection import identify, open_store
from bide.client.engine import Engine
from bide.core.errors import BideError, ConfigurationError
from bide.core.protocol import WORKFLOW
from bide.store.access import Access
from bide.store.sql import Store
from bide.store.values import OFFLOAD_BYTES, with_store

T = TypeVar("T")


class BidePlugin(SimplePlugin):
    """Pass it in `plugins=` to `Client.connect`, to a `Worker` or to a `Replayer`. It takes `Engine`'s arguments.

    Each worker gets an engine beside it, which polls bide's own task queue. With no agents there is none, and the
    worker's workflows can still call agents that run elsewhere.
    """

    def __init__(
        self,
        agents: Iterable[Agent[Any]] | Agent[Any] = (),
        *,
        store: str | None = None,
        codec: PayloadCodec | None = None,
        task_queue: str = "bide",
        **options: Any,
    ) -> None:
        super().__init__(
            "bide",
            data_converter=lambda converter: self._extend(converter, None),
            workflow_runner=_pass_through,
            workflow_failure_exception_types=[BideError],
        )
        if options.keys() & {"address", "client"}:
            raise ConfigurationError("BidePlugin uses its worker's client. Leave out address= and client=.")
        self._agents = [agents] if isinstance(agents, Agent) else list(agents)
        self._store_url, self._codec, self._task_queue = store, codec, task_queue
        self._options = {**options, "store": store, "task_queue": task_queue}
        self._stores: list[Store] = []
        Engine(self._agents, **self._options)  # A mistake shows here, and not once the worker runs.

    def configure_client(self, config: ClientConfig) -> ClientConfig:
        client = Client(config["service_client"], namespace=config["namespace"])
        return {**config, "data_converter": self._extend(config["data_converter"], client)}

    def configure_worker(self, config: WorkerConfig) -> WorkerConfig:
        if self._agents and config["task_queue"] == self._task_queue:
            raise ConfigurationError(
                f"bide's agents need a task queue of their own, and this worker polls {self._task_queue!r}. "
                "Give the worker or BidePlugin another task_queue=."
            )
        config = super().configure_worker(config)
        given = config["client"].config(active_config=True)
        if (extended := self.configure_client(given))["data_converter"] is not given["data_converter"]:
            extended["plugins"] = []
            config["client"] = Client(**extended)
        config["plugin_shutdown_timeout"] = None  # The engine's `drain` decides how long its calls may take.
        return config

    async def run_worker(self, worker: Worker, next: Callable[[Worker], Awaitable[None]]) -> None:
        try:
            if not self._agents:
                return await next(worker)
            async with Engine(self._agents, client=worker.client, **self._options):
                await next(worker)
        finally:
            for store in self._stores:
                await store.close()

    def _extend(self, theirs: DataConverter | None, client: Client | None) -> DataConverter:
        """Only what is sent to an agent goes to bide's store, so the application's other clients need no plugin."""
        theirs = theirs or DataConverter.default
        if self._codec and theirs.payload_codec not in (None, self._codec):
            raise ConfigurationError("The client already has a codec, which bide uses. Leave out BidePlugin's codec=.")
        storage = theirs.external_storage
        if storage and any(driver.name() == "bide" for driver in storage.drivers):
            return theirs
        if store := open_store(self._store_url):
            self._stores.append(store)
        converter = with_store(theirs, _LateAccess(store, client), self._codec)
        assert converter.external_storage is not None
        [ours] = converter.external_storage.drivers

        def select(context: Any, payload: Payload) -> StorageDriver | None:
            if isinstance(context.target, StorageDriverWorkflowInfo) and context.target.type == WORKFLOW:
                return ours if payload.ByteSize() >= OFFLOAD_BYTES else None
            if storage is None or payload.ByteSize() < storage.payload_size_threshold:
                return None
            return storage.driver_selector(context, payload) if storage.driver_selector else storage.drivers[0]

        merged = replace(
            converter.external_storage,
            drivers=[*(storage.drivers if storage else ()), ours],
            driver_selector=select,
            payload_size_threshold=min(OFFLOAD_BYTES, storage.payload_size_threshold if storage else OFFLOAD_BYTES),
        )
        if theirs.failure_converter_class is not DataConverter.default.failure_converter_class:
            converter = replace(converter, failure_converter_class=theirs.failure_converter_class)
        return replace(converter, external_storage=merged)


class _LateAccess(Access):
    """A plugin is set up with no chance to await, so the store learns its namespace on first use."""

    def __init__(self, store: Store | None, client: Client | None) -> None:
        super().__init__(store, patient=False)
        self._client = client

    async def __call__(self, work: Callable[[Store], Awaitable[T]]) -> T:
        if self._client and self.store and not self.store.scope:
            await identify(self._client, self.store)
        return await super().__call__(work)


def _pass_through(runner: WorkflowRunner | None) -> WorkflowRunner:
    """Otherwise the sandbox would load bide anew for each workflow, with error classes of its own."""
    assert runner is not None
    if not isinstance(runner, SandboxedWorkflowRunner):
        return runner
    modules = ("bide", "pydantic", "pydantic_core", "annotated_types", "typing_inspection")
    return replace(runner, restrictions=runner.restrictions.with_passthrough_modules(*modules))
