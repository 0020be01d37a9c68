"""A trainer's changes reach every replica or none, and a replica that joins serves only the fleet's state."""

import asyncio
import itertools
from concurrent.futures import Future

import numpy as np
import pytest

from samebit.base.errors import InvalidRequest, Unavailable
from samebit.protocol.commands import (
    BeginUpdate,
    Continue,
    EndUpdate,
    JoinGroup,
    Pause,
    Ping,
    ReleaseMemory,
    ResumeMemory,
    SetVersion,
    Tensor,
    UpdateFromGroup,
    UpdateFromTensors,
)

from support.adapters import load_scripted
from support.requests import command, request, run_checked, tokens, weights
from support.scripted_fleet import ScriptedFleet

SPREAD = [request(tokens(9, seed)) for seed in range(6)]
JOIN = JoinGroup("group", "nowhere", 1, 1, 2, "gloo")


class InstantGroup:
    """A trainer's group in which each tensor that is announced has come already, with a 1 in it."""

    def __init__(self, *_):
        self.thread = self

    def submit(self, work):
        (future := Future()).set_result(work())
        return future

    def receive(self, tensors):
        return [(tensor.name, np.float32([1, 0])) for tensor in tensors]

    def join(self, *_):
        pass

    check = close = join


@pytest.fixture(autouse=True)
def instant_groups(monkeypatch):
    monkeypatch.setattr("samebit.scheduler.updates.updater.Group", InstantGroup)


def bucket(*names):
    return UpdateFromGroup("group", tuple(Tensor(name, "float32", (2,)) for name in names), "1")


async def commands(ring, *actions):
    return [await command(ring, action) for action in actions][-1]


def restart_manager_with_a_fresh_replica_first(ring):
    """Returns the one that has the trainer's work, which has not joined yet."""
    [old] = ring.replicas.values()
    ring.replicas.clear()
    ring.start(join=False)
    ring.open_session()
    ring.replicas[old.name], old.member = old, None
    return old


def served(ring):
    """Each replica's weights and adapters, as its runner and its scheduler have them."""
    return [(one.runner.weights["a"], [*one.scheduler._adapters.loaded]) for one in ring.replicas.values()]


def phases(ring):
    return [replica.member.phase for replica in ring.replicas.values()]


def wait(ring, ticks):
    for _ in range(ticks):
        ring.fleet.tick()
        ring.drain()


@pytest.mark.parametrize(("change", "after"), [(weights(1), (1, [])), (load_scripted("1", 1), (0, ["1"]))])
async def test_if_any_transfer_is_lost_no_replica_changes(ring, change, after):
    for lost in itertools.count():
        questions = itertools.count()
        ring.network.lose = lambda: next(questions) == lost  # noqa: B023
        try:
            await command(ring, change)
            break
        except InvalidRequest as error:
            assert "no replica has changed" in str(error) and served(ring) == [(0, [])] * 3
            await run_checked(ring, *SPREAD)
    assert lost >= 2 and served(ring) == [after] * 3
    await run_checked(ring, *SPREAD)


@pytest.mark.parametrize(("change", "after"), [(weights(1), (1, [])), (load_scripted("1", 1), (0, ["1"]))])
@pytest.mark.parametrize("victim", ["0", "1"], ids=["the leader", "another"])
async def test_after_a_death_at_any_moment_of_a_change_the_rest_agree_with_the_answer(victim, change, after):
    outcomes = set()
    for steps in range(12):
        ring = ScriptedFleet("mixed", "mixed", "mixed", enable_lora=True)
        update = await ring.command(change)
        ring.step(steps)
        ring.kill(ring.replicas[victim])
        ring.drain()
        try:
            outcome = bool(await update)
        except (InvalidRequest, Unavailable) as error:
            outcome = False
            assert "may have taken effect" not in str(error)
        assert served(ring) == [after if outcome else (0, [])] * 2
        await run_checked(ring, *SPREAD)
        outcomes.add(outcome)
    assert outcomes == ({0, 1} if victim == "0" else {1})


async def test_no_replica_serves_an_update_while_one_has_not_staged_it(ring):
    ring.replicas["2"].is_frozen = True
    update = await ring.command(weights(1))
    ring.drain()
    assert served(ring) == [(0, [])] * 3 and not update.done()
    ring.replicas["2"].is_frozen = False
    ring.drain()
    assert await update and served(ring) == [(1, [])] * 3


async def test_a_bad_update_is_refused_in_one_servers_words(ring):
    with pytest.raises(InvalidRequest, match=r"^the update has no tensors$"):
        await command(ring, UpdateFromTensors("", ()))


async def test_numbered_versions_go_on_under_another_leader(ring):
    unnamed = [UpdateFromTensors("", weights(number).tensors) for number in (1, 2)]
    await command(ring, unnamed[0])
    ring.kill(ring.replicas["0"])
    assert await command(ring, unnamed[1]) == "Now serving weight version update-2."


async def test_an_update_whose_leader_has_gone_does_not_end_as_a_success(ring):
    await command(ring, BeginUpdate())
    ring.kill(ring.replicas["0"])
    with pytest.raises(InvalidRequest, match="has left, so none of it is served"):
        await command(ring, EndUpdate())


@pytest.mark.parametrize("halt", [(Pause("in_place"), Continue()), (ReleaseMemory(), ResumeMemory())])
async def test_one_that_joins_later_gets_the_weights_the_adapters_and_the_pause(ring, halt):
    for action in weights(1), load_scripted("2", 2), halt[0]:
        await command(ring, action)
    ring.network.lose = lambda: True
    late = ring.start()
    wait(ring, 9)
    assert late.member.phase == "joining" and "cannot get the weights of version 1" in late.member.problem
    ring.network.lose = lambda: False
    wait(ring, 16)
    assert late.scheduler.control.state == ring.manager.commands.state and late.scheduler.control.state.halted
    for replica in list(ring.replicas.values())[:3]:
        ring.kill(replica)
    await command(ring, halt[1])
    await run_checked(ring, request(tokens(9)), request(tokens(9), adapter="2"))


async def test_a_trainer_that_never_rests_does_not_keep_a_newcomer_out(ring):
    updates = [await ring.command(weights(number)) for number in range(1, 6)]
    late = ring.start()
    while late.member.phase == "joining":
        ring.step()
    assert ring.fleet.members.state.updates < 3
    ring.drain()
    assert all([await update for update in updates]) and served(ring) == [(5, [])] * 4


async def test_weights_that_are_lost_with_the_last_replica_are_not_replaced_by_others(ring, client):
    await command(ring, weights(1))
    for replica in list(ring.replicas.values()):
        ring.kill(replica)
    ring.start(), ring.start()
    wait(ring, 1)
    response = await client.get("/ready")
    assert response.status == 503 and "cannot get the weights of version 1" in await response.text()
    for action in SetVersion("1"), load_scripted("1", 1):
        with pytest.raises(Unavailable):
            await command(ring, action)
    assert "update-2" in await command(ring, UpdateFromTensors("", weights(2).tensors))
    assert phases(ring) == ["serving"] * 2 and ring.fleet.members.state.changes == 2
    await command(ring, SetVersion("2"))
    await run_checked(ring, *SPREAD)


async def test_an_adapter_that_is_lost_with_the_last_replica_does_not_take_the_base_model_along(ring):
    await command(ring, load_scripted("1", 1))
    for replica in list(ring.replicas.values()):
        ring.kill(replica)
    ring.start()
    ring.drain()
    await run_checked(ring, *SPREAD)
    with pytest.raises(InvalidRequest, match="no adapter is loaded as '1'"):
        await ring.run(request(tokens(9), adapter="1"))


async def test_a_new_tokenizer_manager_keeps_the_trainers_work_whichever_replica_joins_first(ring):
    await command(ring, weights(1))
    await command(ring, load_scripted("1", 1))
    fresh = ring.start(join=False)
    ring.replicas = {fresh.name: fresh} | ring.replicas
    ring.open_session()
    assert served(ring) == [(1, ["1"])] * 4 and ring.manager.commands.state.weight_version == "1"
    await run_checked(ring, *SPREAD)


@pytest.mark.parametrize(
    ("other", "problem"),
    [
        ({"weights": 7}, "cannot get the weights of version default"),
        ({"enable_lora": False}, "is refused, since it has another --enable-lora or --max-lora-rank"),
        ({"enable_return_routed_experts": True}, "is refused, since it has another --enable-return-routed-experts"),
    ],
)
async def test_a_replica_that_cannot_give_the_same_bits_serves_nothing(ring, other, problem, caplog):
    stranger = ring.start(**other)
    wait(ring, 20)
    await run_checked(ring, *SPREAD)
    assert stranger.member.phase == "joining" and not stranger.runner.steps and caplog.text.count(problem) == 1


async def test_a_fleet_that_no_trainer_has_changed_takes_new_weights_once_the_old_replicas_are_gone(ring, caplog):
    old = list(ring.replicas.values())
    ring.start(enable_lora=False)  # which is refused, and must not stand in the way
    ring.start(weights=7, weight_version="7")
    ring.drain()
    for replica in old:
        ring.fleet.drain(replica.member)
    wait(ring, 3)
    assert ring.manager.commands.state.weight_version == "7" and "the fleet takes other weights" in caplog.text
    await run_checked(ring, *SPREAD)


async def test_buckets_that_were_called_lost_are_never_served(ring):
    await commands(ring, JOIN, Pause("retract"), bucket("a"))
    ring.cut(ring.replicas["0"])
    ring.drain()
    assert "none of it is served" in await command(ring, Continue())
    for name in "12":
        ring.kill(ring.replicas[name])
    await commands(ring, Pause("retract"), Continue())
    assert served(ring) == [(0, [])]


async def test_an_update_that_is_served_is_not_called_lost(ring):
    await commands(ring, JOIN, bucket("a", "b", "embed.weight"), bucket("lm_head.weight"))
    ring.kill(ring.replicas["0"])
    assert await command(ring, EndUpdate()) == "No tensors were staged." and served(ring) == [(1, [])] * 2


async def test_a_leader_that_is_drained_between_buckets_stays_for_the_rest(ring):
    await commands(ring, JOIN, BeginUpdate(), bucket("a"))
    ring.fleet.drain(ring.replicas["0"].member)
    await commands(ring, bucket("b"), EndUpdate())
    wait(ring, 1)
    assert served(ring) == [(1, [])] * 3 and phases(ring) == ["gone", "serving", "serving"]


async def test_buckets_are_lost_to_a_replica_that_brings_newer_weights():
    await command(ring := ScriptedFleet("mixed"), weights(3))
    old = restart_manager_with_a_fresh_replica_first(ring)
    await commands(ring, JOIN, BeginUpdate(), bucket("a"))
    ring.join(old)
    ring.step()
    await command(ring, Ping())
    with pytest.raises(InvalidRequest, match="none of it is served"):
        await command(ring, EndUpdate())
    assert served(ring) == [(3, [])] * 2


async def test_a_new_tokenizer_manager_keeps_the_trainers_pause_too():
    await commands(ring := ScriptedFleet("mixed"), weights(1), Pause("retract"), ReleaseMemory())
    ring.join(restart_manager_with_a_fresh_replica_first(ring))
    ring.drain()
    states = [replica.scheduler.control.state for replica in ring.replicas.values()]
    assert [(state.paused, state.released) for state in states] == [("retract", True)] * 2


async def test_the_last_replica_with_a_trainers_weights_waits_for_its_successor():
    await command(ring := ScriptedFleet("mixed"), weights(1))
    ring.fleet.drain(ring.replicas["0"].member)
    wait(ring, 9)
    ring.start()
    wait(ring, 2)
    assert phases(ring) == ["gone", "serving"] and served(ring) == [(1, [])] * 2


async def test_a_ping_is_answered_while_any_replica_can(ring):
    ring.replicas["0"].is_frozen = True
    ping = await ring.command(Ping())
    ring.drain()
    assert await asyncio.wait_for(ping, 1) == ""
