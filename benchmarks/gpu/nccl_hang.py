"""Three NCCL ranks on one GPU, which get stuck in the way that the argument names.

NCCL refuses two ranks on one GPU of one host. With a host id of its own, each rank counts as a node, and NCCL connects
them through its network transport.
"""

import os
import sys
import time

import torch
import torch.distributed as dist

mode, rank = sys.argv[1], int(os.environ["RANK"])
os.environ["NCCL_HOSTID"] = f"node-{rank}"
torch.cuda.set_device(0)
dist.init_process_group("nccl")
second, values = dist.new_group(), torch.ones(4, device="cuda")
dist.all_reduce(values)
dist.all_reduce(values, group=second)
assert values.tolist() == [9, 9, 9, 9]

if mode == "asleep" and rank == 2:
    time.sleep(3600)
while mode == "working" and rank == 2:
    pass
if mode == "different" and rank == 2:
    dist.broadcast(values, 0)
else:
    dist.all_reduce(values, group=second if mode == "crossed" and rank == 2 else None)
torch.cuda.synchronize()
dist.destroy_process_group()
