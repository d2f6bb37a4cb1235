"""Runs the checks of `sharded_checks` on real ranks, as in `python sharded_world.py FOLDER cpu 2x2`.

Each rank appends a line of JSON for each check to FOLDER/RANK.jsonl, so a hang loses only the checks behind it.
"""

import json
import math
import multiprocessing
import sys
import traceback
from datetime import timedelta
from pathlib import Path

import sharded_checks
import sharded_neighbours  # noqa: F401
import sharded_scans  # noqa: F401
import sharded_selective  # noqa: F401
import torch
import torch.distributed as c10d
from support import set_limits
from torch.distributed.device_mesh import init_device_mesh

from tritongrad._core import compiler


def run_rank(rank, folder, device, shape):
    if device == "cuda":
        torch.cuda.set_device(rank)
    world, backend = math.prod(shape), "nccl" if device == "cuda" else "gloo"
    store = c10d.FileStore(str(folder / "store"), world)
    c10d.init_process_group(backend, store=store, rank=rank, world_size=world, timeout=timedelta(seconds=120))
    mesh = init_device_mesh(device, shape)
    for name, check in sharded_checks.for_mesh("x".join(map(str, shape))).items():
        torch.manual_seed(0)
        error = None
        try:
            check(mesh)
        except BaseException:  # pytest's own failures are no Exceptions
            error = traceback.format_exc()
        with (folder / f"{rank}.jsonl").open("a") as log:
            print(json.dumps([name, error]), file=log)
    c10d.barrier()
    c10d.destroy_process_group()


def main(folder, device, shape):
    if compiler.has_kernels(torch.device("cpu")):
        import interpreter

        interpreter.install()
        set_limits(max_tile=16)
    # Forked, so that torch is imported once and not once for each rank.
    context = multiprocessing.get_context("fork")
    others = [
        context.Process(target=run_rank, args=(rank, folder, device, shape), daemon=True)
        for rank in range(1, math.prod(shape))
    ]
    for process in others:
        process.start()
    run_rank(0, folder, device, shape)
    for process in others:
        process.join()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], tuple(map(int, sys.argv[3].split("x"))))
