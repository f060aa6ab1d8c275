"""Runs test functions on ranks that are started once, as processes in a gloo group."""

import dataclasses
import datetime
import functools
import importlib
import inspect
import multiprocessing
import multiprocessing.connection
import os
import tempfile
import traceback
from unittest import mock

import pytest
import torch
import torch.distributed as dist

RANKS = 3
TEST_SECONDS = 180


def topology(name, network="group"):
    """Virtual NVLink domains for the buffers that are set up inside it."""
    return mock.patch.dict(os.environ, FERRO_EP_TOPOLOGY=name, FERRO_EP_NETWORK=network)


def domains():
    """Each rank's domain under the current `topology`."""
    return list(range(RANKS)) if os.getenv("FERRO_EP_TOPOLOGY") == "nolocal" else [0] * RANKS


@dataclasses.dataclass
class Rank:
    index: int
    device: torch.device

    def take(self, *tensors):
        return [tensor.to(self.device) for tensor in tensors]


def collective(test):
    """Makes `test(rank, ...)` run on every rank, once for each kind of device."""

    @functools.wraps(test)
    def run(ranks, **arguments):
        ranks.run(test.__module__, test.__name__, arguments)

    first, *rest = inspect.signature(test).parameters.values()
    run.__signature__ = inspect.Signature([first.replace(name="ranks"), *rest])
    return run


class Ranks:
    def __init__(self, device, count=RANKS):
        self._device, self._count, self._processes, self._pipes = device, count, [], []

    def run(self, *test):
        if not self._processes:
            self._start()
        for pipe in self._pipes:
            pipe.send(test)
        waiting = list(self._pipes)
        while waiting:
            ready = multiprocessing.connection.wait(waiting, TEST_SECONDS)
            failure = _answer(ready[0]) if ready else "no answer in time"
            if failure:
                rank = self._pipes.index((ready or waiting)[0])
                # The others may be anywhere in the test, so the next one gets new ranks.
                self.stop()
                pytest.fail(f"rank {rank}: {failure}", pytrace=False)
            waiting.remove(ready[0])

    def _start(self):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["ferro_ep", "torch._dynamo"])
        self._folder = tempfile.TemporaryDirectory()
        for index in range(self._count):
            ours, theirs = context.Pipe()
            arguments = (index, self._count, self._device, f"{self._folder.name}/store", theirs)
            self._processes.append(context.Process(target=_serve, args=arguments))
            self._processes[-1].start()
            self._pipes.append(ours)
            theirs.close()

    def stop(self):
        """Lets the ranks end by themselves if they can: a killed client can harm an MPS server."""
        for pipe in self._pipes:
            pipe.close()
        for process in self._processes:
            process.join(12)
            process.kill()
        if self._processes:
            self._folder.cleanup()
        self._processes, self._pipes = [], []


def _answer(pipe):
    try:
        return pipe.recv()
    except EOFError:
        return "the process died"


def _serve(index, count, device, store, pipe):
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ["FERRO_EP_TIMEOUT"] = "30"
    torch.set_num_threads(1)
    if device == "cuda":
        torch.cuda.set_device(index % torch.cuda.device_count())
    timeout = datetime.timedelta(seconds=TEST_SECONDS)
    dist.init_process_group("gloo", f"file://{store}", timeout, count, index)
    rank = Rank(index, torch.empty(0, device=device).device)
    try:
        while True:
            module, name, arguments = pipe.recv()
            try:
                test = getattr(importlib.import_module(module), name).__wrapped__
                # Imports take uneven times, which must not count against a short deadline.
                dist.barrier()
                test(rank, **arguments)
            except (Exception, pytest.fail.Exception):
                pipe.send(traceback.format_exc())
                return
            pipe.send(None)
    except (EOFError, ConnectionError):
        return
