"""Real processes in one group, on loopback. Each group serves many tests."""

import datetime
import multiprocessing
import multiprocessing.connection
import os
import pickle
import tempfile
import time
import traceback

import pytest
import torch
import torch.distributed as dist

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
TIMEOUT = 120  # seconds; it covers start-up and the compiling of kernels on a busy machine
SLOW_IMPORTS = [
    "pytest",
    "torch",
    "torch._dynamo",
    "torch._inductor.compile_fx",
    "torch.distributed.tensor.parallel",
    "torch.distributed.tensor.debug",
]


def _context():
    """Ranks are forked from one process that has done the imports, unless those might start CUDA, which forbids it."""
    if torch.cuda.is_available():
        return multiprocessing.get_context("spawn")
    multiprocessing.set_forkserver_preload(SLOW_IMPORTS)
    return multiprocessing.get_context("forkserver")


class Ranks:
    def __init__(self, size, backend="gloo"):
        self.size, self.backend = size, backend
        self._processes, self._pipes, self._folder = [], [], None

    def run(self, function, *args, **kwargs):
        """Calls a module-level function on every rank, with torch seeded alike, and returns the results."""
        if not self._processes:
            self._start()
        try:
            for pipe in self._pipes:
                pipe.send_bytes(pickle.dumps((function, args, kwargs)))
            return self._results()
        except BaseException:
            self.close(grace=0)  # the ranks may be out of step, so the next test gets new ones
            raise

    def close(self, grace=5):
        for pipe in self._pipes:
            pipe.close()
        for process in self._processes:
            process.join(grace)
            process.kill()
            process.join()
        self._processes, self._pipes = [], []
        if self._folder:
            self._folder.cleanup()

    def _start(self):
        self._folder = tempfile.TemporaryDirectory()
        context = _context()
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            arguments = (theirs, self.backend, f"file://{self._folder.name}/store", rank, self.size)
            process = context.Process(target=_serve, args=arguments, daemon=True)
            process.start()
            theirs.close()
            self._processes.append(process)
            self._pipes.append(ours)

    def _results(self):
        results, deadline = {}, time.monotonic() + TIMEOUT
        while waiting := {pipe: rank for rank, pipe in enumerate(self._pipes) if rank not in results}:
            ready = multiprocessing.connection.wait(list(waiting), max(deadline - time.monotonic(), 0))
            if not ready:
                pytest.fail(f"ranks {list(waiting.values())} hang")
            for pipe in ready:
                failure, results[waiting[pipe]] = pickle.loads(pipe.recv_bytes())
                if failure:
                    pytest.fail(f"on rank {waiting[pipe]}:\n{failure}", pytrace=False)
        return [results[rank] for rank in range(self.size)]


def _serve(pipe, backend, store, rank, size):
    os.environ.update(LOOPBACK)
    torch.set_num_threads(1)
    if backend == "nccl":
        torch.cuda.set_device(rank)
    timeout = datetime.timedelta(seconds=TIMEOUT)
    dist.init_process_group(backend, init_method=store, rank=rank, world_size=size, timeout=timeout)
    while True:
        try:
            request = pipe.recv_bytes()
        except (EOFError, ConnectionError):
            return dist.destroy_process_group()
        try:
            function, args, kwargs = pickle.loads(request)
            torch.manual_seed(0)
            pipe.send_bytes(pickle.dumps((None, function(*args, **kwargs))))
        except BaseException:  # pytest's failures are not Exceptions
            pipe.send_bytes(pickle.dumps((traceback.format_exc(), None)))
