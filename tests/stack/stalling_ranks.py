"""python stalling_ranks.py FOLDER SCENARIO...

For each scenario, three gloo ranks get stuck, and the worker's own thread dumps their flight recorders into
FOLDER/SCENARIO.
"""

import importlib
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import torch
import torch.distributed as dist

from repro.protocol import records
from repro.protocol.flight_record import DUMP_MARKER, FLIGHT_RECORD
from repro.worker.flight_recorder import dump_when_asked, recorder_variables


class InductorNeverLoads:
    def find_spec(self, name, *_):
        if name == "torch._inductor":
            time.sleep(3600)


def get_stuck(scenario, rank):
    """Begin the scenario's last collectives, and return their handles."""
    pair, values = dist.new_group([0, 1]), torch.ones(4)
    dist.all_reduce(values)
    if scenario == "healthy" or (scenario in ("absent", "slow-import") and rank == 2):
        return None
    if scenario == "crossed" and rank == 1:
        return dist.broadcast(values, 0, group=pair, async_op=True)
    if scenario == "different" and rank == 2:
        return dist.broadcast(values, 0, async_op=True)
    if scenario == "sizes":  # Rank 0 stays away, or gloo would abort at the difference.
        return rank and dist.broadcast(torch.ones(4 * rank), 0, async_op=True)
    return dist.all_reduce(values, async_op=True)


def be_a_rank(folder, rank):
    rank_folder = records.rank_folder(folder, rank)
    rank_folder.mkdir(parents=True)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), GLOO_SOCKET_IFNAME="lo")
    os.environ.update(recorder_variables(rank_folder, needs_log=False))
    dump_when_asked(rank_folder)
    signal.alarm(240)  # A rank must not wait for ever for a peer that has died.
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=3)
    if folder.name == "slow-import":
        sys.meta_path.insert(0, InductorNeverLoads())
    _handle = get_stuck(folder.name, rank)
    time.sleep(0.5)
    (rank_folder / records.STACK_ASKED).write_text(str(time.time()))
    while len(list(folder.glob(f"rank-*/{FLIGHT_RECORD.format('*')}"))) < 3:
        time.sleep(0.05)
    while folder.name != "slow-import" and any(folder.glob(f"rank-*/{DUMP_MARKER.format('*')}")):
        time.sleep(0.05)


if __name__ == "__main__":
    for name in sys.argv[2:]:
        if name != "slow-import":  # That scenario comes first, and the others share one import.
            importlib.import_module("torch._inductor")
        for number in range(3):
            if os.fork() == 0:
                be_a_rank(Path(sys.argv[1], name), number)
                os._exit(0)
    with suppress(ChildProcessError):
        while True:
            assert os.wait()[1] == 0
