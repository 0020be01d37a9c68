"""The manifests' addresses on a network with one family: each container's arguments, on a host of its own."""

import asyncio
import contextlib
import itertools
import os
import subprocess

import aiohttp
import pytest
import yaml
from yarl import URL

from support.client import metrics, until_status, whole
from support.cluster import tool
from support.image import CHECKOUT
from support.models import save, tiny_llama
from support.network import Host, needs_root
from support.roles import SECRET
from support.server import LAUNCH, running

pytestmark = [pytest.mark.slow, needs_root]
ADDRESSES = {"IPv4": "192.0.2.{}", "IPv6": "2001:db8::{}"}
# test_deploy.py runs the last on IPv4.
CASES = [*itertools.product(["base", "overlays/split"], ADDRESSES), ("overlays/disaggregated", "IPv6")]


def pod_templates(manifests):
    built = subprocess.check_output([tool("kustomize"), "build", CHECKOUT / "deploy/kubernetes" / manifests])
    sets = [one for one in yaml.safe_load_all(built) if one["kind"] == "StatefulSet"]
    return {one["metadata"]["name"]: one["spec"]["template"] for one in sets}


def join(node, host, family, number):
    """The other family is as a cluster leaves it: IPv6 switched off, or IPv4 on loopback alone."""
    if family == "IPv4":
        subprocess.run([*host.prefix, "sh", "-c", "echo 1 > /proc/sys/net/ipv6/conf/all/disable_ipv6"], check=True)
    node.ip(f"link add pod{number} master pods up type veth peer name eth0 netns {host.name}")
    address = ADDRESSES[family].format(number) + ("/24" if family == "IPv4" else "/64 nodad")
    host.ip(f"address add {address} dev eth0", "link set eth0 up")


def client_of(address):
    return aiohttp.ClientSession(URL.build(scheme="http", host=address, port=30000))


async def until_transferred(client):
    """The decode replica has reached the other, at the address that the manager saw."""
    async with asyncio.timeout(30):
        while not (await metrics(client))["samebit:transferred_tokens_total"].value:  # noqa: ASYNC110
            await asyncio.sleep(0.05)


@pytest.mark.parametrize(("manifests", "family"), CASES)
async def test_the_pods_pass_their_probes_and_serve(tmp_path, manifests, family):
    model = save(tiny_llama(), tmp_path / "model")
    pods = pod_templates(manifests)
    numbers = {name: number for number, name in enumerate(pods, start=2)}
    addresses = {name: ADDRESSES[family].format(number) for name, number in numbers.items()}
    services = addresses | {"samebit-tokenizer-manager": addresses["samebit"]}
    names = [f"{address} {name}\n" for name, address in services.items()]
    (tmp_path / "hosts").write_text("".join(names))
    with_names = ["bwrap", "--die-with-parent", "--dev-bind", "/", "/", "--ro-bind", tmp_path / "hosts", "/etc/hosts"]
    with contextlib.ExitStack() as stack:
        node, outsider = stack.enter_context(Host("node")), stack.enter_context(Host("client"))
        node.ip("link add pods up type bridge")
        join(node, outsider, family, 1)
        for name, pod in pods.items():
            join(node, host := stack.enter_context(Host(name)), family, numbers[name])
            arguments = [word.replace("$(MODEL)", str(model)) for word in pod["spec"]["containers"][0]["args"]]
            env = os.environ | {"SAMEBIT_RING_SECRET": SECRET}
            stack.enter_context(running([*host.prefix, *with_names, *LAUNCH, *arguments], env=env))
        stack.enter_context(outsider.visited())
        for address in addresses.values():
            async with client_of(address) as client:
                await asyncio.wait_for(until_status(client, "/ready", 200), 60)
        async with client_of(addresses["samebit"]) as client:
            answer = await whole(client, prompt=list(range(5, 105)), max_tokens=3, ignore_eos=True)
            assert answer["usage"]["completion_tokens"] == 3
            if "disaggregated" in manifests:
                await until_transferred(client)
