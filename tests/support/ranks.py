"""Ranks as threads, with the real shards and gathers. Processes would take seconds each to import torch."""

import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import torch

from samebit.config.settings import Settings
from samebit.engine import prepare_model
from samebit.parallel import distributed
from samebit.scheduler.devices.cpu import Cpu
from samebit.scheduler.runner.runner import ModelRunner
from samebit.scheduler.scheduler import Scheduler


class ThreadRanks(distributed.DistributedRanks):
    local = threading.local()

    def __init__(self, rank, barrier, offers):
        self.rank, self.size, self._barrier, self._offers = rank, barrier.parties, barrier, offers
        self.local.ranks = self

    def everyones(self, own):
        self._offers[self.rank] = own
        self._barrier.wait(60)
        offers = list(self._offers)
        self._barrier.wait(60)
        return offers

    def least(self, value):
        return min(self.everyones(value))


def _all_gather(into, own):
    torch.cat(ThreadRanks.local.ranks.everyones(own), out=into)


def on_ranks(size, folder, work, **settings):
    """What `work(scheduler, runner, rank)` gives on each. Every rank has a scheduler, and all must step alike."""
    settings = Settings(model_path=str(folder), **{"max_total_tokens": 256, "threads": 1} | settings)
    config, barrier, offers = prepare_model(settings), threading.Barrier(size), [None] * size

    def on_one(rank):
        runner = ModelRunner(config, settings, Cpu(settings, config), ThreadRanks(rank, barrier, offers))
        return work(Scheduler(runner, settings), runner, rank)

    with mock.patch.object(distributed, "_all_gather", _all_gather), ThreadPoolExecutor(size) as threads:
        return list(threads.map(on_one, range(size)))
