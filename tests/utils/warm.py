"""Runs the script that `megatron sft` gives to torchrun, in ranks forked from a process that has done the imports."""

import contextlib
import multiprocessing
import os
import runpy
import signal
import sys
import tempfile
import time
import traceback
from concurrent.futures import ProcessPoolExecutor, as_completed
from multiprocessing.connection import wait

from megatron_memfix.tools.doctor import runs

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["tests.utils.preload"])


def execute(run, folder):
    """Like `runs.execute`. When one rank fails the others are killed, as torchrun does."""
    with runs.reserved_port() as port:
        return _supervise(run, folder, runs.prepare(run, folder) | {"MASTER_PORT": port})


def _supervise(run, folder, env):
    ranks = [CONTEXT.Process(target=_rank, args=(run, folder, env, rank)) for rank in range(run.ranks)]
    for rank in ranks:
        rank.start()
    deadline = time.monotonic() + run.timeout_seconds
    try:
        while running := [rank.sentinel for rank in ranks if rank.exitcode is None]:
            if not wait(running, deadline - time.monotonic()):
                raise runs.RunFailed("hung", folder)
            if any(rank.exitcode for rank in ranks):
                break
        if any(rank.exitcode for rank in ranks):
            raise runs.RunFailed("failed", folder)
    finally:
        for rank in ranks:
            rank.kill()
            with contextlib.suppress(ProcessLookupError):
                os.killpg(rank.pid, signal.SIGKILL)  # saving a checkpoint starts helpers
    return folder


def _rank(run, folder, env, rank):
    os.setpgid(0, 0)
    multiprocessing.set_start_method(None, force=True)  # Under torchrun, swift's workers start by the default method.
    log = os.open(folder / runs.LOG, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.environ.update(env, RANK=str(rank), LOCAL_RANK=str(rank))
    os.environ.update(WORLD_SIZE=str(run.ranks), LOCAL_WORLD_SIZE=str(run.ranks))
    sys.argv = ["megatron", *run.words(folder)]
    status = 0
    try:
        from megatron_memfix import switch
        from megatron_memfix.tools.doctor import worker
        from tests.utils import rollouts

        if run.flags.get("rlhf_type") in ("grpo", "gkd"):
            rollouts.install()
        worker.start()
        switch.arm()
        runpy.run_module(f"swift.cli._megatron.{run.command}", run_name="__main__")
    except BaseException:
        traceback.print_exc()
        status = 1
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def call(function, *args, ranks=1):
    """Each rank's result of `function(*args)`, in a process with the stand-in and a gloo group but no patches yet."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        pools = [ProcessPoolExecutor(1, CONTEXT) for _ in range(ranks)]
        jobs = [pool.submit(_join_and_call, folder, rank, ranks, function, args) for rank, pool in enumerate(pools)]
        for pool in pools:  # A failure must not wait for the ranks that it leaves hanging.
            stack.callback(pool.shutdown, wait=False)
            for process in pool._processes.values():
                stack.callback(process.kill)
        for job in as_completed(jobs, timeout=180):
            job.result()
        return [job.result() for job in jobs]


def _join_and_call(folder, rank, ranks, function, args):
    import torch.distributed as dist

    os.environ.update(TRITON_INTERPRET="0", GLOO_SOCKET_IFNAME="lo")
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks)
    result = function(*args)
    dist.barrier()
    return result
