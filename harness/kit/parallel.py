"""Run independent batches in parallel on a CPU. One batch per core is 20% faster than all cores on each batch."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import torch


def get_worker_count(device: torch.device) -> int:
    """The number of batches that `parallel_map` processes concurrently."""
    return torch.get_num_threads() if device.type == "cpu" else 1


def parallel_map(
    function: Callable[[torch.Tensor], torch.Tensor], batches: Sequence[torch.Tensor], *, single_threaded: bool = False
) -> torch.Tensor:
    """Concatenate `function(batch)` over `batches`.

    `function` must need no gradient, use no random generator, and enter autocast itself: all three are thread state.
    With fewer batches than workers, all cores work on each batch, unless `single_threaded` is set.
    """
    worker_count = 1 if torch.compiler.is_compiling() else get_worker_count(batches[0].device)
    if worker_count == 1 or (len(batches) < worker_count and not single_threaded):
        return torch.cat([function(batch) for batch in batches])
    return torch.cat(list(_get_thread_pool(worker_count).map(torch.no_grad()(function), batches)))


@cache
def _get_thread_pool(worker_count: int) -> ThreadPoolExecutor:
    barrier = threading.Barrier(worker_count)

    def set_single_thread(_: int) -> None:
        torch.get_num_threads()  # A thread copies the process's setting at its first call, which must come first.
        torch.set_num_threads(1)
        barrier.wait()

    pool = ThreadPoolExecutor(worker_count)
    list(pool.map(set_single_thread, range(worker_count)))
    torch.set_num_threads(worker_count)  # Restores the setting for threads that start later.
    return pool
