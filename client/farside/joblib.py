"""Importing this module registers the joblib back end "farside", which runs tasks on the current context's workers."""

from __future__ import annotations

import concurrent.futures
import operator
from collections.abc import Callable
from typing import Any

import joblib
from joblib.parallel import AutoBatchingMixin, ParallelBackendBase, SequentialBackend

from farside.code.packing import packed
from farside.code.pool import Pool
from farside.code.sharing import SharedArrays

__all__: list[str] = []


class _Backend(AutoBatchingMixin, ParallelBackendBase):  # type: ignore[misc]
    default_n_jobs = -1
    supports_retrieve_callback = True

    _pool: Pool | None = None
    _arrays: SharedArrays | None = None

    def _devices(self, n_jobs: int | None) -> Any:
        if n_jobs == 0:
            raise ValueError("n_jobs cannot be 0")
        n_jobs = self.default_n_jobs if n_jobs is None else n_jobs
        devices = sorted(Pool()._devices, key=lambda device: device.index)  # one of each worker first
        return devices[: n_jobs if n_jobs > 0 else max(1, len(devices) + 1 + n_jobs)]

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        """Given 1, joblib would run the tasks on the client."""
        return 1 if n_jobs == 1 else max(2, len(self._devices(n_jobs)))

    def configure(self, n_jobs: int | None = 1, parallel: Any = None, **options: Any) -> int:
        self.parallel, self._pool = parallel, Pool(self._devices(n_jobs))
        return self.effective_n_jobs(n_jobs)

    def start_call(self) -> None:
        self._arrays = SharedArrays(writable=False)

    def stop_call(self) -> None:
        self._arrays = None

    def submit(self, func: Any, callback: Callable[[Any], None] | None = None) -> concurrent.futures.Future[Any]:
        assert self._pool is not None
        try:
            (future,) = self._pool._submit(packed(operator.call), [((func,), {})], self._arrays, anywhere=True)
        except Exception as error:  # Later batches are submitted from a callback, where nobody would see this.
            (future := concurrent.futures.Future()).set_exception(error)
        if callback is not None:
            future.add_done_callback(callback)
        return future

    def retrieve_result_callback(self, out: concurrent.futures.Future[Any]) -> Any:
        return out.result()

    def abort_everything(self, ensure_ready: bool = True) -> None:
        if (pool := self._pool) is not None:
            self._pool = Pool(pool._devices)
            pool.shutdown(wait=False, cancel_futures=True)

    def terminate(self) -> None:
        self.reset_batch_stats()
        self.abort_everything()

    def get_nested_backend(self) -> tuple[Any, None]:
        return SequentialBackend(nesting_level=(self.nesting_level or 0) + 1), None


joblib.register_parallel_backend("farside", _Backend)
