"""The ring across hosts, with no sockets: what a role makes of frames, and what the cores make of a new session."""

import asyncio

import msgspec
import pytest
from msgspec.structs import replace

from samebit.base.errors import RingBroken
from samebit.cli.flags import parse_flags
from samebit.config.settings import Settings
from samebit.frontend.dialects.sampling import grammar_for
from samebit.multihost.identity import identity_of, schema_of
from samebit.multihost.link_monitor import Header, LinkMonitor
from samebit.multihost.relay import Relay
from samebit.protocol.commands import Continue, Pause
from samebit.protocol.grammar import Format
from samebit.protocol.messages import Abort, Goodbye, Hello, Load, Ready

from support.requests import command, request, run_checked, tokens, weights
from support.scripted import CONFIG, Ring
from support.toy_tokenizers import TOY

OWN = identity_of(Settings(model_path="toy"), CONFIG)


@pytest.fixture
def changes():
    return []


@pytest.fixture
def monitor(changes):
    return LinkMonitor("detokenizer", OWN, 1, changes.append)


def beat(number, sender=1, **more):
    return Header(**{"sender": sender, "number": number, "role": "scheduler", "identity": OWN} | more)


def frame(number, sender=1, **more):
    return beat(number, sender, identity=None, **more)


def test_nothing_counts_before_a_beat_has_shown_who_sends(monitor, changes):
    assert [monitor.admits(header) for header in (frame(5), beat(6), frame(7))] == [False, True, True]
    assert changes == [""]


def test_a_lost_frame_is_trouble_once_even_if_only_a_beat_follows(monitor, changes):
    assert all(monitor.admits(header) for header in (beat(0), frame(1), beat(3), frame(4)))
    assert changes == ["", "messages from the scheduler to the detokenizer were lost", ""]


def test_trouble_further_up_is_passed_on_and_its_frames_are_dropped(monitor, changes):
    headers = beat(0), frame(1, link_error="far off"), beat(2, link_error="far off"), frame(3)
    assert [monitor.admits(header) for header in headers] == [True, False, False, True]
    assert changes == ["", "far off", ""]


def test_a_second_sender_takes_over_only_from_one_that_has_gone_silent(monitor, changes):
    for number in range(10):
        assert monitor.admits(beat(number)) and not monitor.admits(beat(number, sender=2))
        monitor.tick()
    for number in range(10, 14):
        assert changes == [""] and not monitor.admits(beat(number, sender=2))
        monitor.tick()
    assert monitor.admits(beat(14, sender=2)) and not monitor.admits(beat(10))
    assert changes == ["", "the detokenizer has heard nothing from the scheduler in 1 s (--peer-timeout)", ""]


def test_one_that_has_said_farewell_is_not_waited_for(monitor, changes):
    headers = beat(0, busy=True), beat(1, link_error="it has shut down", last=True), beat(0, sender=2)
    assert [(monitor.admits(header), monitor.busy) for header in headers] == [
        (True, True),
        (False, False),
        (True, False),
    ]
    assert changes == ["", "it has shut down", ""]


@pytest.mark.parametrize(
    ("stranger", "link_error"),
    [
        ({"identity": OWN | {"version": "9.0"}}, f"a scheduler whose version is 9.0 and not {OWN['version']}"),
        ({"identity": identity_of(Settings(model_path="other"), CONFIG)}, "whose model is other and not toy"),
        (
            {"identity": identity_of(Settings(model_path="toy"), replace(CONFIG, eos_token_ids=(1,)))},
            "whose model's eos_token_ids is [1] and not",
        ),
        ({"role": "tokenizer-manager"}, "the tokenizer-manager's --ring-next leads to the detokenizer"),
    ],
)
def test_a_stranger_is_refused_by_name_and_does_not_keep_the_right_one_out(monitor, changes, stranger, link_error):
    assert not any(monitor.admits(header) for header in (beat(0, **stranger), frame(1), beat(2, **stranger)))
    assert len(changes) == 1 and link_error in changes[0]
    assert monitor.admits(beat(0, sender=2))


def test_a_models_folder_may_differ_between_hosts():
    elsewhere = Settings(model_path="/models/a", served_model_name="toy", threads=3)
    assert identity_of(elsewhere, replace(CONFIG, folder="/models/a", chat_template="{{ messages }}")) == OWN


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("ending", [[Goodbye()], []])
async def test_a_new_session_finds_no_request_of_the_last_but_its_weights_and_its_pause(ending, overlap):
    ring = Ring(overlap=overlap, max_running_requests=2, chunked_prefill_size=16)
    await command(ring, weights(1))
    ring.workers.held = True
    compiling = request(tokens(3), grammar=grammar_for(Format("regex", "a+", "regex")), ignore_eos=False)
    async with ring.manager.generate(request(tokens(9), tokens(70, 1), n=2, max_tokens=99), compiling):
        ring.step(3)
        await command(ring, Pause("in_place"))
        assert ring.scheduler.grammars.waiting and ring.detokenizer.requests and ring.manager.load.waiting
        ring.manager.shut_down("the link was cut")
    assert not any(isinstance(message, Abort) for message in ring.to_scheduler)
    ring.workers.held = False
    ring.open_session(*ending)
    state = ring.manager.commands.state
    assert (state.weight_version, state.paused) == ("1", "in_place")
    await command(ring, Continue())
    await run_checked(ring, request(tokens(9)), request(tokens(70, 1), n=2))  # under the last session's ids


def test_a_new_session_hears_of_the_load_even_if_that_has_not_changed(ring):
    ring.scheduler.policy.preemptions = 3
    ring.step()
    _, ready, load = ring.scheduler.step([Hello(7, TOY.to_str())])
    assert (type(ready), ready.session, load) == (Ready, 7, Load(preemptions=3))


class ScriptedLink:
    def __init__(self, *arrivals):
        self.arrivals, self.sent = list(arrivals), []
        self.send = self.sent.extend

    async def receive(self):
        if not self.arrivals:
            raise asyncio.CancelledError
        if isinstance(arrival := self.arrivals.pop(0), RingBroken):
            raise arrival
        return arrival


async def test_after_a_loss_a_child_gets_nothing_but_goodbye_until_the_next_hello():
    first, second = Hello(1, ""), Hello(2, "")
    link = ScriptedLink(
        [Abort(0)], [first], [Abort(1)], RingBroken(), [Abort(2)], RingBroken(), [Abort(3), second, Abort(4)]
    )
    with pytest.raises(asyncio.CancelledError):
        await Relay(None, None, link)._carry_in(child := ScriptedLink())
    assert child.sent == [first, Abort(1), Goodbye(), second, Abort(4)]


LOCAL = "--role scheduler --ring-listen localhost:1 --ring-next"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--role scheduler --ring-listen 127.0.0.1:1", "--role scheduler needs --ring-listen and --ring-next"),
        ("--ring-next 127.0.0.1:1", "need a --role"),
        (f"{LOCAL} detokenizer:2", "off loopback, the roles need a shared secret"),
        (f"{LOCAL} 127.0.0.1.example:2", "off loopback"),
        (f"{LOCAL} [::1]:2 --ring-listen 0.0.0.0:1", "off loopback"),
        (f"{LOCAL} [::1]:2 --ring-secret hush", "16 characters or more"),
        *((f"{LOCAL} {bad}", "expected HOST:PORT") for bad in ("host", "host:0", "host:65536", "::1:2", "a;b:2", ":2")),
    ],
)
def test_flags_that_make_no_ring(capsys, flags, message):
    with pytest.raises(SystemExit):
        parse_flags(["--model", "m", *flags.split()])
    assert message in (said := capsys.readouterr().err) and "hush" not in said


def test_addresses_as_people_write_them():
    flags = "--model m --role tokenizer_manager --ring-listen tcp://LocalHost:1 --ring-next [::1]:2"
    settings, _ = parse_flags(flags.split())
    assert (settings.role, settings.ring_listen, settings.ring_next) == ("tokenizer-manager", "127.0.0.1:1", "[::1]:2")


def test_the_messages_schema_changes_with_a_field_and_not_with_a_docstring():
    def schema(*fields, doc=None):
        inner = msgspec.defstruct("Inner", fields, namespace={"__doc__": doc})
        return schema_of(msgspec.defstruct("Outer", [("parts", tuple[inner, ...] | None)]))

    a, b = ("a", int), ("b", int)
    assert schema(a, b) == schema(a, b, doc="Reworded.")
    assert schema(a, b) not in [schema(b, a), schema(a), schema(a, ("c", int)), schema(a, ("b", float))]
    assert schema(("a", int, 16)) != schema(("a", int, 17)) and schema(("a", list[int])) != schema(("a", set[int]))
