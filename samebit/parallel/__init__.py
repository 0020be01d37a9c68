"""Tensor parallelism, with the bits of one device.

Each rank computes whole outputs: some columns of every matmul, and some heads of attention. They are then gathered,
which only copies. No sum is cut between ranks, so there is no order of adding that could depend on their number.
"""
