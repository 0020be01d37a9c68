"""Rank 0 of a group of two, made as slime makes it. It broadcasts one tensor of ones, and ends when its input does."""

import socket
import sys

import torch
from torch.distributed import distributed_c10d as c10d

if __name__ == "__main__":
    name, handle, size = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    listener = socket.socket(fileno=handle)
    host, port = listener.getsockname()
    c10d.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    store = c10d.PrefixStore(name, torch.distributed.TCPStore(host, port, 2, True, master_listen_fd=listener.detach()))
    group, _ = c10d._new_process_group_helper(
        2, 0, [], c10d.Backend("gloo"), store, name, timeout=c10d.default_pg_timeout
    )
    c10d._world.pg_group_ranks[group] = {0: 0, 1: 1}
    c10d.broadcast(torch.ones(size), 0, group)
    sys.stdin.read()
