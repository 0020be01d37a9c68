"""The policy asks for no pages below a sequence's `reserved`. So whatever takes away that room has to lower it."""

from samebit.base.generation import GenerationParams
from samebit.kernels.interface import PAGE_SIZE
from samebit.protocol.messages import Generate
from samebit.scheduler.batching.kv_manager import KVManager
from samebit.scheduler.batching.policy import BatchPolicy
from samebit.scheduler.batching.priority import PriorityOrder
from samebit.scheduler.batching.sequence import Sequence
from samebit.scheduler.batching.slot_table import SlotTable
from samebit.scheduler.sampling.sampler import SamplingRules


def test_new_weights_make_a_position_that_runs_again_copy_its_cached_page():
    manager, order = KVManager(pages=8, caching=True), PriorityOrder(8)
    policy = BatchPolicy(manager, max_running=8, prefill_budget=64, slots=SlotTable(0, load=None))
    for number in range(2):
        request = Generate(number, (tuple(range(PAGE_SIZE)),), GenerationParams(), seeds=(0,))
        order.arrive(request, serving=0)
        policy.enqueue(Sequence.first_of(request, 0, SamplingRules(request, 32), order))
    first, second = policy.waiting
    manager.advance(first, policy.plan()[first])
    assert policy.plan()[second] == 1 and second.pages[0] == first.pages[0]

    manager.outdate([first, second])
    policy.plan()
    assert second.pages[0] != first.pages[0]
