"""Worker processes as the runner sees them: calls with a time limit, which survive a crash or a hang."""

import contextlib
import multiprocessing
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any

from benchmarks.worker import Suite, serve

START_LIMIT = 120.0

# Forking from a server that has imported torch, but never touched CUDA, replaces a crashed worker in a second or two.
_CONTEXT = multiprocessing.get_context("forkserver")
# The first backward with an incoming gradient imports the second of these, and sympy with it.
_CONTEXT.set_forkserver_preload(["torch", "torch.fx.experimental.symbolic_shapes", "triton"])
_STARTING = threading.Lock()


class Failed(Exception):
    def __init__(self, result: dict[str, Any]) -> None:
        super().__init__(result["message"])
        self.result = result


class Worker:
    """A process that starts on first use, and again after it has been lost."""

    def __init__(self, suite: Suite) -> None:
        self._suite = suite
        self._scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self._running: tuple[Any, Connection] | None = None
        self._refusal: dict[str, Any] | None = None

    def start(self) -> None:
        with _STARTING:
            if self._refusal:
                raise Failed(self._refusal)
            if self._running:
                return
            ours, theirs = _CONTEXT.Pipe()
            process = _CONTEXT.Process(target=serve, args=(theirs, self._suite), daemon=True)
            process.start()
            theirs.close()
            self._running = process, ours
        try:
            self.call("start", self._scratch.name, limit=START_LIMIT)
        except Failed as failed:
            # A process that cannot start would otherwise be started again for every case.
            self._refusal = failed.result
            self._stop()
            raise

    def call(self, command: str, *arguments: Any, limit: float) -> Any:
        self.start()
        assert self._running
        connection = self._running[1]
        try:
            connection.send((command, arguments))
            if not connection.poll(limit):
                self._stop()
                raise Failed({"status": "timeout", "message": f"no result within {limit:g} s"})
            value, failure, healthy = connection.recv()
        except (EOFError, OSError):
            raise Failed({"status": "crashed", "message": f"the process ended with code {self._stop()}"}) from None
        if not healthy:
            self._stop()
        if failure:
            raise Failed(failure)
        return value

    def _stop(self) -> int | None:
        running, self._running = self._running, None
        if not running:
            return None
        running[0].kill()
        running[0].join(30)
        return running[0].exitcode

    def close(self) -> None:
        with _STARTING:
            self._refusal = {"status": "stopped", "message": "the run was stopped"}
        self._stop()
        self._scratch.cleanup()


def in_parallel(workers: Sequence[Worker], task: Callable[[Worker], None]) -> None:
    """Runs `task` for every worker at once. A worker that fails here fails again, on the record, at its next call."""

    def guarded(worker: Worker) -> None:
        with contextlib.suppress(Failed):
            task(worker)

    threads = [threading.Thread(target=guarded, args=(worker,), daemon=True) for worker in workers]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


class MemoryBudget:
    """Keeps the parallel workers from asking for more device memory than there is."""

    def __init__(self, total: float) -> None:
        self._total = total
        self._held = 0
        self._changed = threading.Condition()

    @contextlib.contextmanager
    def hold(self, nbytes: int) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: self._held == 0 or self._held + nbytes <= self._total)
            self._held += nbytes
        try:
            yield
        finally:
            with self._changed:
                self._held -= nbytes
                self._changed.notify_all()
