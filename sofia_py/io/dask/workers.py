"""The connection to a Dask cluster: submit functions, and retrieve their results, log messages and errors."""

import logging
import pickle
import threading
import time
import warnings
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from importlib.metadata import version
from operator import itemgetter
from typing import Any

from distributed import Client, Future, KilledWorker, get_worker
from distributed.comm import CommClosedError

from sofia_py import __version__
from sofia_py.io.dask.storage import TransientStorageError, describe_certificate_error
from sofia_py.runtime.errors import SofiaError
from sofia_py.runtime.memory import restore_allocator_defaults
from sofia_py.runtime.progress import log
from sofia_py.runtime.threads import use_threads

CONNECT_TIMEOUT_SECONDS = 5  # For the scheduler, and then for a first worker.
HEARTBEAT_TIMEOUT_SECONDS = 45  # A job fails if no worker responds for this long. A nanny restarts one sooner.
_RETRY_DELAY_SECONDS = 0.5, 1, 2, 4, 8  # Before each retry of a task after a transient storage error.


class DaskWorkers:
    """The workers of a cluster. Each future holds a pair: the function's result and its log messages."""

    def __init__(self, client: Client) -> None:
        self.client, self.scheduler = client, client.scheduler

    def broadcast_value(self, value: Any) -> Future:
        """Send a large value once, and return its future. Workers fetch it from each other or from the scheduler."""
        return self.submit_task(pickle.loads, pickle.dumps(value))

    def submit_task(self, function: Any, *arguments: Any, use_all_threads: bool = False) -> Future:
        """Return the future of the call. The function and any argument may be a future, which stands for its result."""
        call = function, *arguments
        futures = {index: item for index, item in enumerate(call) if isinstance(item, Future)}
        # The other arguments are pickled, so that Dask does not search them for task specifications.
        pickled_call = pickle.dumps([None if isinstance(item, Future) else item for item in call])
        return self.client.submit(_execute_task, __version__, use_all_threads, pickled_call, futures, pure=False)

    def get_result(self, future: Future) -> Any:
        """Wait for the task, log its messages and return its result."""
        value, messages = self._wait_for_result(future)
        _log_messages(messages)
        return value

    def wait_for_task(self, future: Future) -> Future:
        """Wait for the task and log its messages. Return its future: the result stays on the worker."""
        _log_messages(self._wait_for_result(self.client.submit(itemgetter(1), future, pure=False)))
        return future

    def run_task(self, function: Any, *arguments: Any) -> Any:
        """Return the result of the call, run on one worker with all its threads."""
        return self.get_result(self.submit_task(function, *arguments, use_all_threads=True))

    def _wait_for_result(self, future: Future) -> Any:
        """Poll the workers' heartbeats, since Dask would wait forever for an absent, disconnected or frozen one."""
        poll_seconds = HEARTBEAT_TIMEOUT_SECONDS / 15
        latest_heartbeat, received_time = 0.0, time.monotonic()
        while time.monotonic() - received_time < HEARTBEAT_TIMEOUT_SECONDS:
            with suppress(TimeoutError):
                future.exception(poll_seconds)
                break
            with suppress(OSError):
                identity = self.client.sync(self.scheduler.identity, n_workers=-1, callback_timeout=poll_seconds)
                heartbeat = max((worker["last_seen"] for worker in identity["workers"].values()), default=0)
                if heartbeat > latest_heartbeat:
                    latest_heartbeat, received_time = heartbeat, time.monotonic()
        else:
            address = self.scheduler.address
            raise SofiaError(
                f"{address}: no worker heartbeat for {HEARTBEAT_TIMEOUT_SECONDS} s; start a worker and rerun"
            )
        return future.result()


def _log_messages(messages: list[tuple[int, str]]) -> None:
    for level, message in messages:
        log.log(level, "%s", message)


class _LogCollector(logging.Handler):
    """Collects the log messages of the thread that created it."""

    def __init__(self) -> None:
        super().__init__()
        self.thread, self.messages = threading.get_ident(), list[tuple[int, str]]()

    def emit(self, record: logging.LogRecord) -> None:
        if record.thread == self.thread:
            self.messages.append((record.levelno, vars(record)["unspelled"]))


def _execute_task(
    client_version: str, use_all_threads: bool, pickled_call: bytes, futures: dict[int, Any]
) -> tuple[Any, Any]:
    _check_version(client_version, get_worker().address, __version__)  # A worker may have joined late.
    restore_allocator_defaults()
    call = pickle.loads(pickled_call)
    function, *arguments = [futures[index][0] if index in futures else item for index, item in enumerate(call)]
    log.setLevel(logging.INFO)
    log.addHandler(collector := _LogCollector())
    log.propagate = False
    try:
        with use_threads(get_worker().state.nthreads if use_all_threads else 1):
            for delay in _RETRY_DELAY_SECONDS:
                with suppress(TransientStorageError):
                    return function(*arguments), collector.messages
                collector.messages.clear()
                time.sleep(delay)
            return function(*arguments), collector.messages
    except SofiaError as error:
        error.__context__ = None  # Dask would send it too, and a driver's exception may not be picklable.
        raise
    finally:
        log.removeHandler(collector)


def _check_version(expected: str, worker: str, actual: Any) -> None:
    if actual != expected:
        installed = f"sofia-py {actual}" if isinstance(actual, str) else "no sofia-py"
        raise SofiaError(f"worker {worker} has {installed}, expected {expected}; install it on every machine")


@contextmanager
def connect_to_cluster(address: str) -> Iterator[DaskWorkers]:
    """Yield the workers of the scheduler at `address`. Connection failures become `SofiaError`."""
    logging.getLogger("distributed").setLevel(logging.CRITICAL + 1)  # Its failures also arrive as exceptions.
    warnings.filterwarnings("ignore", "Sending large graph")
    try:
        client = Client(address, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        if message := describe_certificate_error(error):
            raise SofiaError(f"{address}: {message}; check Dask's ca-file") from None
        detail = f"within {CONNECT_TIMEOUT_SECONDS} s" if isinstance(error, OSError) else f"({error})"
        if address.startswith("tls://"):
            detail += ", or it rejected the client's TLS certificate"
        raise SofiaError(f"{address}: no Dask scheduler responded {detail}") from None
    try:
        try:
            client.wait_for_workers(1, CONNECT_TIMEOUT_SECONDS)
        except TimeoutError:
            raise SofiaError(f"{address}: the scheduler has no workers; start one with `dask worker`") from None
        for worker, worker_version in client.run(version, "sofia-py", on_error="return").items():
            _check_version(__version__, worker, worker_version)
        yield DaskWorkers(client)
    except KilledWorker:
        raise SofiaError(f"{address}: one task repeatedly killed its worker; increase the workers' memory") from None
    except CancelledError, CommClosedError:
        raise SofiaError(f"{address}: the scheduler disconnected or cancelled the job") from None
    finally:
        client.close(timeout=CONNECT_TIMEOUT_SECONDS)
