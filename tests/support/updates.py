"""Updates to a scheduler in this process."""

from samebit.llm.weights import update

from support.models import carry_out


def send(scheduler, tensors):
    """As `LLM.update_weights` does."""
    with update(tensors, None, print) as buckets:
        [done] = [carry_out(scheduler, bucket) for bucket in buckets]
    return done
