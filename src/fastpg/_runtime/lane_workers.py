"""Workers that each own some lanes for the duration of a call.

An executor cannot send two tasks to the same worker. Each worker therefore runs one long task, which connects to the
caller's socket and serves requests until the caller shuts the socket down or exits.
"""

import os
import pickle
import socket
import tempfile
import threading
import time
from collections.abc import Generator
from concurrent import futures
from contextlib import ExitStack, closing, suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path

from .._utils.pickling import serialize, serialize_error
from .._utils.validation import Array
from ..policies import Policy
from .env_spec import recreate_env_spec
from .lanes import POLL_SECONDS, LaneGroup, LaneSpec, Segment, SegmentRequest
from .payload import Payload
from .workers import as_executor
lazy from .process_pool import open_process_pool

_START_TIMEOUT = 60.0  # seconds, for the first worker
_STRAGGLER_TIMEOUT = (
    3.0  # seconds after the latest connection, since an executor may have fewer workers than there are tasks
)
_CLOSE_TIMEOUT = 30.0  # seconds for an idle worker to close its environments
_BUSY_CLOSE_TIMEOUT = 2.0  # seconds for a worker that is serving a request, and may be hung
_READ_BYTES = 1 << 16


class WorkerFailure(Exception):
    """Raised if a worker has exited, or could not create its lanes."""


class LaneWorker:
    """The caller's end of the connection to a worker."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._is_busy = False

    def create_lanes(self, payload: Payload, policy: Policy, specs: list[LaneSpec]) -> None:
        """Create a lane for each of `specs`, from the `EnvSpec` in `payload`."""
        self._send((payload, policy, specs))

    def request_segments(self, parameters: list[Array], requests: list[SegmentRequest]) -> None:
        self._send((parameters, requests))

    def request_close(self) -> None:
        duplicate = socket.fromfd(self._connection.fileno(), socket.AF_UNIX, socket.SOCK_STREAM)
        with duplicate, suppress(OSError):  # macOS reports an error if the worker has already disconnected.
            duplicate.shutdown(socket.SHUT_WR)

    def wait_until_closed(self, start_time: float) -> None:
        """Discard replies until the worker disconnects, which it does after closing its environments, or a timeout."""
        deadline = start_time + (_BUSY_CLOSE_TIMEOUT if self._is_busy else _CLOSE_TIMEOUT)
        connection = self._connection
        with suppress(ConnectionError):
            while wait([connection], deadline - time.monotonic()) and os.read(connection.fileno(), _READ_BYTES):
                pass

    def receive_segments(self) -> Generator[None, None, list[Segment]]:
        """Wait for the requested segments, and yield about every `POLL_SECONDS`. Re-raise a lane's exception."""
        try:
            while not self._connection.poll(POLL_SECONDS):
                yield
            reply: list[Segment] | Exception = pickle.loads(self._connection.recv_bytes())
        except (EOFError, OSError) as error:
            raise WorkerFailure(f"its connection was closed ({error!r})") from None
        self._is_busy = False
        if isinstance(reply, Exception):
            raise reply
        return reply

    def _send(self, message: object) -> None:
        try:
            data = serialize(message)
        except Exception as error:
            raise WorkerFailure(f"the environment or the policy cannot be pickled ({error!r})") from None
        self._is_busy = True
        with suppress(OSError):  # `receive_segments` reports a closed connection
            self._connection.send_bytes(data)


def start_workers(
    executor: futures.Executor | None, count: int, stack: ExitStack
) -> Generator[None, None, list[LaneWorker]]:
    """Submit `count` tasks to `executor`, or to new processes if it is None, and return the workers that connect.

    Closing `stack` stops them.
    """
    tasks: list[futures.Future[None]] = []
    pool = stack.enter_context(open_process_pool(count, tasks)) if executor is None else as_executor(executor)
    workers: list[LaneWorker] = []
    connections = stack.enter_context(ExitStack())
    stack.callback(_close_workers, workers)
    with tempfile.TemporaryDirectory(prefix="fastpg-") as directory, socket.socket(socket.AF_UNIX) as listener:
        address = str(Path(directory, "lanes"))
        try:
            listener.bind(address)
            listener.listen(count)
            for _ in range(count):
                tasks.append(pool.submit(serve_lanes, address, (os.getpid(), threading.get_ident())))
        except Exception as error:
            raise WorkerFailure(repr(error)) from None
        listener.settimeout(POLL_SECONDS)
        deadline = time.monotonic() + _START_TIMEOUT
        while len(workers) < sum(not task.done() for task in tasks) and time.monotonic() < deadline:
            with suppress(TimeoutError):
                workers.append(LaneWorker(connections.enter_context(Connection(listener.accept()[0].detach()))))
                deadline = time.monotonic() + _STRAGGLER_TIMEOUT
            yield
    for task in tasks:
        task.cancel()  # A task that has started is not affected.
    if not workers:
        errors = [task.exception() for task in tasks if task.done() and not task.cancelled()]
        raise WorkerFailure(repr(errors[0]) if errors else f"no worker has started within {_START_TIMEOUT:.0f} s")
    return workers


def _close_workers(workers: list[LaneWorker]) -> None:
    start_time = time.monotonic()
    for worker in workers:
        worker.request_close()
    for worker in workers:
        worker.wait_until_closed(start_time)


def serve_lanes(address: str, caller: tuple[int, int]) -> None:
    """Create the lanes that the caller specifies, and collect their segments on request, in a worker.

    `caller` is the process id and the thread id of the caller.
    """
    if caller == (os.getpid(), threading.get_ident()):
        raise RuntimeError("the executor runs its tasks in the calling thread")
    with socket.socket(socket.AF_UNIX) as client:
        client.connect(address)
        connection = Connection(client.detach())
    with connection, ExitStack() as stack, suppress(EOFError, ConnectionError, KeyboardInterrupt):
        message = connection.recv_bytes()
        try:
            payload, policy, specs = pickle.loads(message)
            env_spec = payload.load(recreate_env_spec)
            group = LaneGroup((stack.enter_context(closing(recreate_env_spec(env_spec))) for _ in specs), policy, specs)
        except Exception as error:
            connection.recv_bytes()
            connection.send_bytes(serialize_error(WorkerFailure(repr(error))))
            return
        while reply := _serve_request(connection, group):
            connection.send_bytes(reply)


def _serve_request(connection: Connection, group: LaneGroup) -> bytes | None:
    """Return the pickled reply to the next request, or None if the caller has closed the connection meanwhile."""
    generator = group.collect_segments(*pickle.loads(connection.recv_bytes()))
    try:
        while not connection.poll():
            deadline = time.monotonic() + POLL_SECONDS
            while time.monotonic() < deadline:
                next(generator)
    except StopIteration as stop:
        return serialize(stop.value)
    except Exception as error:
        return serialize_error(error)
    return None
