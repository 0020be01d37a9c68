"""When a group's buckets take effect, and what the update routes refuse. test_updates.py has a real group."""

import asyncio
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from msgspec.structs import replace

from samebit.base.errors import InvalidRequest
from samebit.scheduler.updates.staging import Staging
from samebit.weights.parameters import Layout

from support.client import until, whole
from support.requests import weights
from support.scripted import CONFIG

EMBEDDING, HEAD = "model.embed.weight", "lm_head.weight"
JOIN = {"master_address": "127.0.0.1", "master_port": 1, "rank_offset": 1, "world_size": 2}


class Trainer:
    """Stands in for the group too, so that a test decides when a bucket arrives, and what is in it."""

    def __init__(self, ring, client):
        self.ring, self.client, self.thread, self.sent = ring, client, ThreadPoolExecutor(1), threading.Event()
        self.sent.set()

    def join(self):
        pass

    close = join

    def receive(self, tensors):
        assert self.sent.wait(30)
        if self.value is None:
            raise InvalidRequest("the connection was lost")
        return [(tensor.name, np.full(tensor.shape, self.value, np.float32)) for tensor in tensors]

    async def send(self, value, *names, **more):
        self.value = value
        body = {"names": names, "dtypes": ["float32"] * len(names), "shapes": [[2]] * len(names)} | more
        return await self.call("/update_weights_from_distributed", **body)

    async def rejoin(self):
        await self.call("/init_weights_update_group", **JOIN)

    async def call(self, route, **body):
        async with self.client.post(route, json=body) as response:
            reply = await response.json()
        assert response.status == (200 if reply.get("success", True) else 400)
        return reply

    @property
    def served(self):
        return self.ring.manager.commands.state.weight_version, *self.ring.runner.weights.values()


@pytest.fixture
async def trainer(ring, client, monkeypatch):
    trainer = Trainer(ring, client)
    monkeypatch.setattr("samebit.scheduler.updates.updater.Group", lambda *_: trainer)
    await whole(client, "/init_weights_update_group", **JOIN)
    return trainer


OLD = ("default", 0, 0, 0)


async def test_buckets_take_effect_together(trainer):
    reply = await trainer.send(1, EMBEDDING, "a", weight_version=5)
    assert "2 of 3 tensors are staged and not served yet" in reply["message"] and reply["weight_version"] == "default"
    assert trainer.served == OLD
    assert (await trainer.send(1, "b"))["weight_version"] == "5"
    assert trainer.served == ("5", 1, 1, 1)
    await trainer.send(2, "b", "a", EMBEDDING)
    assert trainer.served == ("update-2", 2, 2, 2)


@pytest.mark.parametrize("order", [[HEAD, EMBEDDING, "a", "b"], [EMBEDDING, "a", "b", HEAD], ["a", "b", HEAD]])
async def test_a_tied_head_may_come_anywhere(trainer, order):
    for version in 1, 2:
        await trainer.call("/pause_generation")
        for name in order:
            assert (await trainer.send(version, name, weight_version=version))["success"]
        await trainer.call("/continue_generation")
        assert trainer.served == (str(version), version, version, version)


@pytest.mark.parametrize("position", range(4))
async def test_a_value_head_may_come_anywhere_among_a_wrappers_names(trainer, caplog, position):
    names = [f"module.pretrained_model.{name}" for name in (EMBEDDING, "a", "b")]
    names.insert(position, "module.v_head.summary.weight")
    for version in 1, 2:
        for name in names:
            assert (await trainer.send(version, name, weight_version=version))["success"]
        assert trainer.served == (str(version), version, version, version)
    assert caplog.text.count("does not use: module.v_head.summary.weight") == 1


async def test_a_trailing_embedding_is_no_update_of_its_own(trainer):
    await trainer.call("/pause_generation")
    for name in HEAD, "a", "b", EMBEDDING:
        await trainer.send(1, name, weight_version=1)
    await trainer.call("/continue_generation")
    assert trainer.served == ("1", 1, 1, 1)


async def test_between_begin_and_end_nothing_takes_effect_and_some_tensors_will_do(trainer):
    for names, served in ([EMBEDDING, "a", "b"], ("1", 1, 1, 1)), (["a"], ("2", 1, 2, 1)):
        before = trainer.served
        await trainer.call("/begin_weight_update")
        await trainer.send(int(served[0]), *names)
        assert trainer.served == before
        await trainer.call("/end_weight_update", weight_version=served[0])
        assert trainer.served == served


async def test_a_pause_that_ends_on_some_tensors_says_so(trainer, caplog):
    await trainer.call("/pause_generation")
    await trainer.send(1, "a", weight_version="5")
    assert "Only 1 of 3 tensors came" in (await trainer.call("/continue_generation"))["message"]
    assert trainer.served == ("5.partial", 0, 1, 0) and "5.partial" in caplog.text


async def test_a_later_pause_does_not_serve_what_a_trainer_left_behind(trainer):
    await trainer.send(1, "a")
    await trainer.call("/pause_generation")
    await trainer.call("/continue_generation")
    assert trainer.served == OLD


@pytest.mark.parametrize("ending", ["/continue_generation", "/end_weight_update"])
async def test_after_a_bad_bucket_the_others_are_never_served(trainer, ending):
    await trainer.call("/pause_generation")
    await trainer.send(1, EMBEDDING)
    assert "a holds a NaN" in (await trainer.send(np.nan, "a"))["message"]
    assert "send the update again" in (await trainer.send(1, "b"))["message"]
    assert "failed" in (await trainer.call(ending))["message"]
    assert trainer.served == OLD
    await trainer.send(2, EMBEDDING, "a", "b", weight_version=2)
    assert trainer.served == ("2", 2, 2, 2)


FAULTS = {
    "NaN": lambda trainer, name: trainer.send(np.nan, name),
    "lost": lambda trainer, name: trainer.send(None, name),
    "malformed": lambda trainer, name: trainer.send(1, name, dtypes=[]),
    "misaddressed": lambda trainer, name: trainer.send(1, name, group_name="other"),
    "superseded": lambda trainer, _: trainer.ring.manager.commands.run(replace(weights(0), version="default")),
}


@pytest.mark.parametrize("fault", FAULTS)
async def test_the_end_of_an_update_with_a_gap_is_refused(trainer, fault):
    await trainer.call("/begin_weight_update")
    await trainer.send(1, EMBEDDING)
    await FAULTS[fault](trainer, "a")
    await trainer.rejoin()
    await trainer.send(1, "b")
    assert not (await trainer.call("/end_weight_update", weight_version=1))["success"]
    assert trainer.served == OLD


async def test_after_a_malformed_bucket_its_broadcasts_are_not_taken_for_the_next(trainer):
    await FAULTS["malformed"](trainer, "a")
    assert "no group" in (await trainer.send(1, "b"))["message"]


@pytest.mark.parametrize("seed", range(12))
async def test_whatever_fails_the_weights_are_those_of_one_update(trainer, seed):
    """The trainer gives no versions. After a fault it goes on, tries that bucket again, or gives up the update."""
    rng = random.Random(seed)
    names = [*rng.sample([EMBEDDING, "a", "b"], 3), *[HEAD] * (seed % 2)]
    for value in range(1, 16):
        opening, closing = rng.choice(
            [(), (), ("/pause_generation", "/continue_generation"), ("/begin_weight_update", "/end_weight_update")]
        ) or (None, None)
        failing = rng.choice([None, rng.choice(names)])
        await trainer.rejoin()
        if opening:
            await trainer.call(opening)
        for name in names:
            if name == failing:
                await FAULTS[rng.choice(["NaN", "lost"])](trainer, name)
                await trainer.rejoin()
                if (reaction := rng.choice(["go on", "retry", "give up"])) == "give up":
                    break
                if reaction == "go on":
                    continue
            await trainer.send(value, name)
            assert len(set(trainer.served[1:])) == 1
        if closing:
            await trainer.call(closing)
        assert trainer.served[1:] == (value if failing is None else trainer.served[1],) * 3


@pytest.mark.parametrize("declared", [False, True])
@pytest.mark.parametrize("again, served", [(1, (1, 1, 1)), (2, (0, 0, 0))])
async def test_a_bucket_may_come_twice_only_with_the_same_values(trainer, declared, again, served):
    if declared:
        await trainer.call("/begin_weight_update")
    for value, name in (1, EMBEDDING), (1, "a"), (again, "a"), (1, "b"):
        await trainer.send(value, name)
    await trainer.call("/end_weight_update")
    assert trainer.served[1:] == served


async def test_a_pause_starts_afresh_after_an_update_that_failed(trainer):
    await trainer.send(np.nan, EMBEDDING)
    await trainer.call("/pause_generation")
    await trainer.send(1, "a")
    await trainer.call("/continue_generation")
    assert trainer.served == ("update-1.partial", 0, 1, 0)


async def test_a_version_that_comes_too_late_names_no_other_weights(trainer):
    await trainer.send(1, EMBEDDING, "a", "b")
    assert "no tensors are staged" in (await trainer.call("/end_weight_update", weight_version=7))["message"]
    await trainer.send(2, EMBEDDING, "a", "b")
    assert trainer.served == ("update-2", 2, 2, 2)


async def test_a_trailing_head_that_has_come_untied_is_refused(trainer):
    await trainer.send(1, EMBEDDING, "a", "b")
    assert "differs from the tensor that it is tied to" in (await trainer.send(2, HEAD))["message"]


async def test_a_new_trainer_need_not_end_what_the_last_one_began(trainer):
    await trainer.call("/begin_weight_update")
    await trainer.send(1, EMBEDDING)
    await trainer.rejoin()
    await trainer.send(2, EMBEDDING, "a", "b")
    assert trainer.served == ("update-1", 2, 2, 2)


@pytest.mark.parametrize("first, second", [({"weight_version": 1}, {"weight_version": 2}), ({}, {})])
async def test_two_updates_never_mix(trainer, first, second):
    await trainer.send(1, EMBEDDING, "a", **first)
    await trainer.send(2, "b", *([] if first else ["a"]), **second)
    assert trainer.served == OLD


async def test_while_a_bucket_is_awaited_the_old_weights_serve(trainer, client, ring):
    await trainer.call("/pause_generation")
    await trainer.send(1, EMBEDDING)
    trainer.sent.clear()
    sending = asyncio.create_task(trainer.send(1, "a", "b"))
    await until(lambda: ring.scheduler.control.jobs)
    assert "still arriving" in (await trainer.call("/end_weight_update"))["message"]
    await trainer.call("/continue_generation")
    assert (await whole(client, prompt="a"))["choices"][0]["weight_version"] == "default"
    trainer.sent.set()
    await sending
    assert trainer.served == ("update-1", 1, 1, 1)


@pytest.mark.parametrize("aborts", [False, True])
async def test_an_update_aborts_requests_only_if_asked_to(trainer, client, ring, aborts):
    await trainer.call("/pause_generation")
    waiting = asyncio.create_task(whole(client, prompt="a", ignore_eos=True))
    await until(lambda: ring.manager.requests)
    reply = await trainer.send(1, EMBEDDING, "a", "b", abort_all_requests=aborts)
    await trainer.call("/continue_generation")
    assert reply["num_paused_requests"] == (not aborts)
    assert (await waiting)["choices"][0]["finish_reason"] == ("abort" if aborts else "length")


BUCKET = {"names": ["a"], "dtypes": ["float32"], "shapes": [[2]]}


@pytest.mark.parametrize(
    "route, body, cause",
    [
        ("update_weights_from_tensor", {"serialized_named_tensors": ["gAQ="]}, "Use /update_weights_from_distributed"),
        ("update_weights_from_disk", {}, "model_path"),
        ("update_weights_from_disk", {"model_path": "/no/such/folder"}, "/no/such/folder is not a folder"),
        ("update_weights_from_disk", {"model_path": "/" + "a" * 300}, "too long"),
        ("update_weights_from_disk", {"model_path": "~nobody-at-all/x"}, "home directory"),
        ("update_weights_from_disk", {"model_path": "/x", "load_format": "pt"}, "load_format"),
        ("update_weights_from_disk", {"model_path": "/x", "weight_version": "a\nb"}, "printable"),
        ("update_weights_from_disk", {"model_path": "/x", "weight_verison": "1"}, "did you mean"),
        ("init_weights_update_group", JOIN | {"backend": "nccl"}, "must be gloo"),
        ("init_weights_update_group", JOIN | {"rank_offset": 0}, "rank_offset"),
        ("init_weights_update_group", JOIN | {"master_port": 65536}, "master_port"),
        ("destroy_weights_update_group", {"group_name": "other"}, "no group 'other'"),
        ("update_weights_from_distributed", BUCKET | {"group_name": "other"}, "no group 'other'"),
        ("update_weights_from_distributed", BUCKET | {"dtypes": []}, "same length"),
        ("update_weights_from_distributed", BUCKET | {"shapes": [[-1]]}, "shapes"),
        ("update_weights_from_distributed", BUCKET | {"shapes": [[3]]}, "a has shape [3], but the model's has [2]"),
        ("update_weights_from_distributed", BUCKET | {"shapes": [[2**30] * 3]}, "more than twice the model"),
        ("update_weights_from_distributed", BUCKET | {"names": ["decoder.a"]}, "has no tensor decoder.a"),
        ("update_weights_from_distributed", BUCKET | {"load_format": "flattened_bucket"}, "load_format"),
    ],
)
async def test_refusals(trainer, route, body, cause):
    trainer.value = 1
    reply = await trainer.call(f"/{route}", **body)
    assert not reply["success"] and cause in reply["message"]
    assert trainer.served == OLD


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16, np.float32, np.float64])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_value_that_cannot_be_served_is_found_among_good_ones(dtype, sign):
    def stage(value):
        Staging(Layout(CONFIG, "float16", {"a": (3,)})).add([("a", np.array([-2, sign * value, 3]).astype(dtype))])

    stage(60000)
    for value in np.nan, np.inf, 70000:
        with pytest.raises(InvalidRequest, match="a holds a NaN, an infinity or"), np.errstate(over="ignore"):
            stage(value)
