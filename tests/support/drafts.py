"""Counts the guesses that a ring accepts, by their kind."""

from samebit.scheduler.batching.lookup import Lookup

KINDS = {"guessed from itself", "guessed from a running sibling", "guessed from a finished sibling"}
KINDS |= {"guessed under a grammar", "guessed beside a prefill"}


def count_accepted_guesses(ring, seen):
    speculator, kinds = ring.scheduler.speculator, {}
    add, drafts, apply_draft = speculator.add, speculator.drafts, ring.scheduler.apply_draft

    def add_and_watch(sequence, forked_from):
        add(sequence, forked_from)
        if lookup := speculator._lookups.get(sequence):
            lookup._longest_match = lambda sources: noted(sequence, lookup, Lookup._longest_match(lookup, sources))

    def noted(sequence, lookup, match):
        sibling = "a finished sibling" if match[0] is lookup.group.finished else "a running sibling"
        kinds[sequence] = [f"guessed from {'itself' if match[0] is lookup._text else sibling}"]
        kinds[sequence] += ["guessed under a grammar"] * bool(sequence.request.grammar)
        return match

    def noted_drafts(plan):
        for sequence in (made := drafts(plan)):
            kinds[sequence] += ["guessed beside a prefill"] * any(other.in_prompt for other in plan)
        return made

    def apply_and_count(sequence, draft, draws):
        before = speculator.accepted
        apply_draft(sequence, draft, draws)
        seen.update(kinds.get(sequence, []) * (speculator.accepted - before))

    speculator.add, speculator.drafts, ring.scheduler.apply_draft = add_and_watch, noted_drafts, apply_and_count
