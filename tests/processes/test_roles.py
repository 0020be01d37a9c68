"""The three roles as real servers, over tcp. Run with -s to see the times."""

import asyncio
import json
import os
import signal
import socket
import time

import msgspec
import pytest
import zmq

from samebit.base.errors import FatalError, RingBroken
from samebit.config.settings import Settings
from samebit.engine import prepare_model
from samebit.kernels.interface import ARITHMETIC
from samebit.multihost import identity
from samebit.multihost.link_monitor import Header
from samebit.multihost.secret import RingSecret
from samebit.multihost.tcp_link import TcpLink
from samebit.protocol.messages import Abort

from support.client import (
    COMPLETIONS,
    PROBES,
    answers,
    ending,
    metrics,
    open_request,
    until_metric,
    until_status,
    whole,
)
from support.models import PASSAGE, SMOL, save, tiny_llama, trained
from support.network import needs_root
from support.roles import DETOKENIZER, MANAGER, NEXT, ROLES, SCHEDULER, SECRET, Hosts, Roles
from support.scripted import CONFIG
from support.server import children_of, free_ports, launch, watching


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save(tiny_llama(max_position_embeddings=100000), tmp_path_factory.mktemp("model"))


async def on_one_host(model, *probes):
    with launch(model) as server:
        async with server.client() as client:
            return await answers(client, *probes)


@pytest.fixture(scope="module")
def expected(folder):
    return asyncio.run(on_one_host(folder))


async def two_open_requests(client, **body):
    endings = asyncio.gather(*(ending(client, stream=stream, **body) for stream in (True, False)))
    await until_metric(client, "vllm:num_requests_running", 2)
    return [endings]


async def test_they_start_in_any_order_and_each_can_be_lost_and_come_back(folder, expected, tmp_path):
    with Roles(folder, "--peer-timeout", 3) as roles:
        async with roles.start(MANAGER).client() as client:
            await until_status(client, "/ready", 503, "has not heard from the detokenizer yet")
            assert (await client.get("/live")).status == 200 and (await metrics(client))["samebit:ready"].value == 0
            assert "vllm:num_preemptions_total" not in await metrics(client)  # a 0 would look like a reset
            async with roles.start(DETOKENIZER).client() as probe:
                await until_status(probe, "/ready", 200)
                await until_status(client, "/ready", 503, "the detokenizer has not heard from the scheduler yet")
            roles.start(SCHEDULER)
            await until_status(client, "/ready", 200)
            assert await answers(client) == expected
            new = trained(folder, tmp_path / "new", seed=1)
            await whole(client, "/update_weights_from_disk", model_path=str(new), weight_version="new")
            updated = await answers(client)
            assert updated != expected

            [endings] = await two_open_requests(client)
            roles.servers[DETOKENIZER].process.kill()
            assert set(await endings) == {
                f"the {MANAGER} has heard nothing from the detokenizer in 3 s (--peer-timeout)"
            }
            roles.start(DETOKENIZER)
            await until_status(client, "/ready", 200)
            assert (await metrics(client))["vllm:num_requests_running"].value == 0
            assert await answers(client) == updated

            [endings] = await two_open_requests(client)
            roles.servers[MANAGER].process.kill()
            assert await endings == ["broken"] * 2
            roles.start(MANAGER)
            await until_status(client, "/ready", 200)
            assert await answers(client) == updated

            [endings] = await two_open_requests(client)
            os.kill(children_of(roles.servers[SCHEDULER].process.pid)["scheduler"], signal.SIGKILL)
            assert set(await endings) == {"the scheduler process was killed by signal 9 (Killed)"}
            assert roles.servers[SCHEDULER].process.wait(30) == 1
            roles.start(SCHEDULER)
            await until_status(client, "/ready", 200)
            assert await answers(client) == expected  # the update went with it, and the version says so
            assert (
                roles.servers[MANAGER]
                .log.read_text()
                .count("the scheduler came back with other weights: its fingerprint")
                == 1
            )


async def test_another_model_is_refused_and_sigterm_to_all_three_loses_no_request(folder, expected):
    with Roles(folder, "--drain-timeout", 600, "--served-model-name", "right") as roles:
        for role in ROLES:
            roles.start(role, *["--served-model-name", "wrong"] * (role == SCHEDULER), secret=None)
        async with roles.servers[MANAGER].client() as client:
            await until_status(client, "/ready", 503, "refuses a scheduler whose model is wrong and not right")
            roles.servers[SCHEDULER].process.send_signal(signal.SIGINT)
            assert roles.servers[SCHEDULER].process.wait(30) == 0
            roles.start(SCHEDULER, secret=None)
            await until_status(client, "/ready", 200)

            children = children_of(roles.servers[SCHEDULER].process.pid)
            assert await answers(client) == expected
            # So far the ring knows nothing of this request, which is open all the same.
            body = json.dumps(PROBES[0]).encode()
            reader, writer = await open_request(roles.ports[MANAGER], COMPLETIONS, body[:9], len(body))
            await until_metric(client, "samebit:open_requests", 1)
            for server in roles.servers.values():
                server.process.terminate()
            await asyncio.sleep(3)  # longer than a role that did not wait would take to end
            with watching(children) as ended:
                writer.write(body[9:])
                assert json.loads((await reader.read()).partition(b"\r\n\r\n")[2]).get("choices") == expected[0]
                writer.close()
                assert [server.process.wait(30) for server in roles.servers.values()] == [0] * 3 and ended(30)


def test_a_role_of_another_arithmetic_is_refused(monkeypatch):
    own = identity.identity_of(Settings(model_path="toy"), CONFIG)
    monkeypatch.setattr(identity, "ARITHMETIC", ARITHMETIC + 1)
    theirs = identity.identity_of(Settings(model_path="toy"), CONFIG)
    assert identity.difference(own, theirs) == f"whose arithmetic is {ARITHMETIC + 1} and not {ARITHMETIC}"


def link_of(role, listen, following, secret=SECRET):
    addresses = {"ring_listen": f"127.0.0.1:{listen}", "ring_next": f"127.0.0.1:{following}"}
    return TcpLink(Settings(model_path="toy", role=role, **addresses), CONFIG, secret)


@pytest.mark.parametrize("lacks", [None, "any secret", "this secret", "the client's key"])
async def test_only_a_sender_with_the_secret_is_heard(lacks):
    """The last case is CURVE's own default, under which the server's public key would be enough."""
    own, nowhere = free_ports(2)
    async with link_of(SCHEDULER, own, nowhere) as link:
        watching = asyncio.create_task(link.watch())
        with pytest.raises(RingBroken, match="not heard"):
            await link.receive()
        with zmq.Context() as context, context.socket(zmq.PUSH) as sender, sender.get_monitor_socket() as monitor:
            sender.linger = 0
            if lacks != "any secret":
                RingSecret(SECRET.upper() if lacks == "this secret" else SECRET.strip()).present(sender)
            if lacks == "the client's key":
                sender.curve_publickey, sender.curve_secretkey = zmq.curve_keypair()
            sender.connect(f"tcp://127.0.0.1:{own}")
            sender.send(b"not even a frame of ours")
            sender.send_multipart(
                [*map(msgspec.msgpack.encode, [Header(1, 0, MANAGER, "", link._identity), [Abort(7)]])]
            )
            outcome = await asyncio.to_thread(handshake, monitor)
            assert (outcome == zmq.EVENT_HANDSHAKE_SUCCEEDED) == (lacks is None)
            if lacks is None:
                assert [await link.receive() for _ in range(2)] == [[], [Abort(7)]]
            assert link._arrivals.empty() and not watching.done()
        watching.cancel()


def handshake(monitor):
    while (event := int.from_bytes(monitor.recv_multipart()[0][:2], "little")) < zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL:
        pass
    return event


async def test_a_taken_ring_port_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(FatalError, match=r"--ring-listen.*in use"):
        async with link_of(SCHEDULER, taken.getsockname()[1], 1):
            pass


def test_only_the_scheduler_needs_the_weights(folder, tmp_path):
    (tmp_path / "config.json").write_bytes((folder / "config.json").read_bytes())
    for role in MANAGER, DETOKENIZER:
        assert prepare_model(Settings(model_path=str(tmp_path), role=role)).layers == 2
    with pytest.raises(FatalError, match=r"has no model\.safetensors"):
        prepare_model(Settings(model_path=str(tmp_path), role=SCHEDULER))


@pytest.mark.slow
@needs_root
async def test_three_hosts_give_the_bits_of_one_and_get_over_a_cut_in_each_wire():
    model = prepare_model(Settings(model_path=SMOL)).folder
    common = {"seed": 7, "logprobs": 5, "echo": True, "max_tokens": 12}
    probes = [
        common | {"prompt": PASSAGE[:200], "n": 2},
        common | {"prompt": "1, 2, 3,", "temperature": 0, "stop": "6"},
    ]
    expected = await on_one_host(model, probes)
    with Hosts(model, "--peer-timeout", 3) as hosts:
        for role in reversed(ROLES):
            hosts.start(role)
        async with hosts.servers[MANAGER].client() as client:
            await until_status(client, "/ready", 200)
            assert await answers(client, probes) == expected
            for role in ROLES:
                [endings] = await two_open_requests(client, max_tokens=8000)
                hosts.set_wire(role, "down")
                cut = time.monotonic()
                silence = f"the {NEXT[role]} has heard nothing from the {role} in 3 s (--peer-timeout)"
                assert await asyncio.wait_for(endings, 60) == [silence] * 2
                failed = time.monotonic()
                assert (await client.post(COMPLETIONS, json=probes[0])).status == 503
                await asyncio.sleep(3)  # until ZeroMQ has given the connection up too
                hosts.set_wire(role, "up")
                mended = time.monotonic()
                await until_status(client, "/ready", 200)
                print(f"\n{role}: errors after {failed - cut:.1f} s, service after {time.monotonic() - mended:.1f} s")
                assert (await metrics(client))["vllm:num_requests_running"].value == 0
                assert await answers(client, probes) == expected
