"""`--ray`: schedules trials on a Ray cluster. The run directory and budget stay in the driver."""

import asyncio
import itertools
import logging
import os
import socket
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, get_args
from urllib.parse import urlsplit

from proctor.errors import MachineError, SandboxError, TrialError, UsageError

try:
    import ray
except ImportError:
    raise UsageError(
        "--ray requires Ray; in Proctor's clone, run: pip install -c constraints.txt '.[ray]'"
    ) from None

from proctor.models.budget import Budget
from proctor.options import Options, SandboxKind
from proctor.results.schema import TrialResult
from proctor.results.store import create_trial_directory
from proctor.runner.cluster.node import Node
from proctor.runner.cluster.transfer import PortablePickle
from proctor.trial.context import Trial
from proctor.trial.lifecycle import create_initial_result, run_trial, store_result_on_exit

MAX_CONCURRENCY = 4096
MAX_WORKER_FAILURES = 5
"""The limit on worker failures for one trial, and on worker starts for one node."""
WORKER_TIMEOUT_SEC = 120
"""How long a worker may take to start, and how long a run waits while it has no usable worker."""
_CONNECT_TIMEOUT_SEC = 10
_NODE_POLL_INTERVAL_SEC = 1


@asynccontextmanager
async def connect_cluster(
    options: Options, budget: Budget, hidden_paths: Collection[Path], log: Callable[[str], None]
) -> AsyncIterator["Cluster"]:
    """Connect to the cluster at `options.ray` and start its workers. Stop them on exit."""
    async with AsyncExitStack() as stack:
        if not ray.is_initialized():
            # In the main thread, Ray would replace the SIGTERM handler.
            await asyncio.to_thread(_initialize_ray, options.ray or "")
            stack.push_async_callback(asyncio.to_thread, ray.shutdown)
        cluster = Cluster(options, budget, hidden_paths, log)
        stack.push_async_callback(cluster.close)
        await cluster.start_workers()
        yield cluster


def _initialize_ray(address: str) -> None:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        # Ray retries an unreachable address for minutes, and starts a new cluster for `local`.
        if address != "auto":
            url = urlsplit(f"//{address}")
            if not (url.hostname and url.port):
                raise ValueError("expected HOST:PORT")
            socket.create_connection((url.hostname, url.port), _CONNECT_TIMEOUT_SEC).close()
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (OSError, ValueError, RuntimeError) as error:
        raise UsageError(
            f"--ray {address}: cannot join the cluster ({error}); run this command on a cluster node, "
            "with `auto` or the HOST:PORT that `ray start --head` printed"
        ) from None


class _Slot(NamedTuple):
    """Capacity for one trial. The ordering uses every node's first slot before any node's second."""

    index_on_node: int
    sequence_number: int
    node: Node | None
    """None signals that no usable node remains."""


class Cluster:
    """Maintains one worker on each node that has a CPU, as nodes join and leave."""

    def __init__(
        self, options: Options, budget: Budget, hidden_paths: Collection[Path], log: Callable[[str], None]
    ) -> None:
        self._options = options
        self._budget = budget
        self._hidden_paths = hidden_paths
        self._log = log
        self._nodes_by_id: dict[str, Node] = {}
        self._start_counts: Counter[str] = Counter()
        self._pickled_agents: dict[str, PortablePickle] = {}
        self._sequence_numbers = itertools.count()
        self._free_slots: asyncio.PriorityQueue[_Slot] = asyncio.PriorityQueue()
        self._background_tasks: list[asyncio.Task[Any]] = []

    @property
    def sandbox_name(self) -> str:
        return self._options.sandbox

    async def start_workers(self) -> None:
        """Start a worker on each node. A run uses one kind of sandbox: for `auto`, the best on any node."""
        nodes = await self._discover_nodes()
        start_errors = await asyncio.gather(*map(self._start_node, nodes))
        sandbox_names = {node.sandbox_name for node in nodes}
        available_kinds = [kind for kind in get_args(SandboxKind) if kind in sandbox_names]
        if not available_kinds:
            reason = start_errors[0] if nodes else "no node has a CPU; add one with `ray start --address`"
            raise UsageError(f"--ray {self._options.ray}: no node can run trials: {reason}")
        self._options = replace(self._options, sandbox=available_kinds[0])
        for node, start_error in zip(nodes, start_errors, strict=True):
            self._register_node(node, start_error)
        self._background_tasks.append(asyncio.create_task(self._monitor_nodes()))

    async def run_trial(self, trial: Trial) -> TrialResult:
        """Run `trial` in the first free slot. Retry it if its worker is lost or its node fails."""
        result = None
        lost_worker_count = 0
        while True:
            async with self._acquire_slot() as node:
                # Skip locally: only the driver knows the amount spent and the agent's original paths.
                if self._budget.exhausted_reason or trial.agent.get_skip_reason(trial.task):
                    return await run_trial(trial)
                result = await self._run_on_node(node, trial, result)
                if node is None:
                    return result
                node, result = await self._retry_on_other_nodes(node, trial, result)
                worker_was_lost = node.is_lost and result.status == "error"
                if not worker_was_lost or lost_worker_count >= MAX_WORKER_FAILURES:
                    return result
                lost_worker_count += 1
                self._log(f"Retrying {trial.task.key}: {result.reason}.")

    async def close(self) -> None:
        for task in self._background_tasks:
            task.cancel()
        await asyncio.gather(*self._background_tasks, return_exceptions=True)
        await asyncio.gather(*(node.close() for node in self._nodes_by_id.values()))

    async def _discover_nodes(self) -> list[Node]:
        """Create a `Node` for each live Ray node with a CPU that is new, or whose worker was lost."""
        new_nodes = []
        for node_info in await asyncio.to_thread(ray.nodes):
            node_id = node_info["NodeID"]
            previous_node = self._nodes_by_id.get(node_id)
            needs_worker = previous_node is None or (
                previous_node.is_lost and self._start_counts[node_id] < MAX_WORKER_FAILURES
            )
            if needs_worker and node_info["Alive"] and node_info["Resources"].get("CPU"):
                node = Node(node_id, node_info["NodeManagerAddress"], self._budget, self._log)
                self._start_counts[node_id] += 1
                self._nodes_by_id[node_id] = node
                new_nodes.append(node)
        return new_nodes

    async def _start_node(self, node: Node) -> str | None:
        """Start the worker on `node`. Return an error message on failure, or None."""
        try:
            await asyncio.wait_for(node.start(self._options, self._hidden_paths), WORKER_TIMEOUT_SEC)
        except TimeoutError:
            return f"the worker on {node.name} did not start within {WORKER_TIMEOUT_SEC} s; see `ray status`"
        except SandboxError as error:
            return f"{error}; check that the node is running, and has Proctor with the `ray` extra"
        except TrialError as error:
            return f"{node.name}: {error}"
        return None

    def _register_node(self, node: Node, start_error: str | None) -> None:
        """Add the slots of `node` to the pool, unless it failed to start or lacks the run's sandbox."""
        if start_error:
            self._disable_node(node, start_error)
        elif node.sandbox_name != self.sandbox_name:
            self._disable_node(node, f"{node.name} has no {self.sandbox_name} sandbox")
        for index in range(node.slot_count):
            self._free_slots.put_nowait(_Slot(index, next(self._sequence_numbers), node))

    def _disable_node(self, node: Node, reason: str) -> None:
        self._log(f"Not using a node: {reason}.")
        node.slot_count = 0

    async def _monitor_nodes(self) -> None:
        """Start workers on new nodes, until no node has been usable for WORKER_TIMEOUT_SEC."""

        async def add_node(node: Node) -> None:
            self._register_node(node, await self._start_node(node))

        last_usable_time = time.monotonic()
        while time.monotonic() - last_usable_time < WORKER_TIMEOUT_SEC:
            await asyncio.sleep(_NODE_POLL_INTERVAL_SEC)
            with suppress(ray.exceptions.RayError):  # The head node is unreachable.
                for node in await self._discover_nodes():
                    self._background_tasks.append(asyncio.create_task(add_node(node)))
            if any(node.is_usable for node in self._nodes_by_id.values()):
                last_usable_time = time.monotonic()
        self._free_slots.put_nowait(_Slot(0, next(self._sequence_numbers), None))

    @asynccontextmanager
    async def _acquire_slot(self) -> AsyncIterator[Node | None]:
        """Hold a free slot and yield its node, or None if no usable node remains."""
        slot = await self._free_slots.get()
        while slot.node and not slot.node.is_usable:
            slot = await self._free_slots.get()
        try:
            yield slot.node
        finally:
            self._free_slots.put_nowait(slot)

    async def _retry_on_other_nodes(
        self, node: Node, trial: Trial, result: TrialResult
    ) -> tuple[Node, TrialResult]:
        """While `result.machine_failed`, rerun `trial` on another node. Return the last node and result.

        The caller keeps the first node's slot, so a node that fails fast cannot overload the others.
        """
        failure_reasons: dict[Node, str | None] = {}
        while result.machine_failed and not node.is_lost and len(failure_reasons) < MAX_WORKER_FAILURES:
            failure_reasons[node] = result.reason
            candidates = [
                candidate
                for candidate in self._nodes_by_id.values()
                if candidate.is_usable and candidate not in failure_reasons
            ]
            if not candidates:
                break
            node = candidates[next(self._sequence_numbers) % len(candidates)]
            result = await self._run_on_node(node, trial, result)
        if result.reward is not None and node.slot_count:
            for failed_node, reason in failure_reasons.items():
                if failed_node.slot_count:
                    self._disable_node(
                        failed_node, f"it failed a trial that another node completed ({reason})"
                    )
        return node, result

    async def _run_on_node(
        self, node: Node | None, trial: Trial, previous_result: TrialResult | None
    ) -> TrialResult:
        """Run `trial` once on `node` and store the result, adding the usage of `previous_result`."""
        result = create_initial_result(trial)
        result.sandbox = self.sandbox_name
        result.retries = previous_result.retries + 1 if previous_result else 0
        node_failed = False
        with store_result_on_exit(trial, result):
            try:
                create_trial_directory(trial.directory)
                if node is None:
                    raise TrialError("the cluster has no usable worker; add a node, and use --resume")
                worker_result = await node.run_trial(trial, self._get_pickled_agent(trial))
                vars(result).update(vars(worker_result), retries=result.retries + worker_result.retries)
                node_failed = worker_result.machine_failed
            except MachineError:
                node_failed = True
                raise
            finally:
                if previous_result and previous_result.input_tokens:
                    result.add_usage(
                        previous_result.input_tokens, previous_result.output_tokens, previous_result.cost_usd
                    )
        result.machine_failed = node_failed  # A failure in the driver, such as a full disk, does not count.
        return result

    def _get_pickled_agent(self, trial: Trial) -> PortablePickle:
        if trial.agent.name not in self._pickled_agents:
            self._pickled_agents[trial.agent.name] = PortablePickle.from_agent(trial.agent)
        return self._pickled_agents[trial.agent.name]
