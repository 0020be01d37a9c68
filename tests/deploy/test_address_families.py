"""The manifests' addresses on a network with one family: each container's arguments, on a host of its own."""

import asyncio
import contextlib
import os
import subprocess

import aiohttp
import pytest
import yaml
from yarl import URL

from support.client import until_status, whole
from support.cluster import tool
from support.image import CHECKOUT
from support.models import save, tiny_llama
from support.network import Host, needs_root
from support.roles import SECRET
from support.server import LAUNCH, running

pytestmark = [pytest.mark.slow, needs_root]
ADDRESSES = {"IPv4": "192.0.2.{}", "IPv6": "2001:db8::{}"}


def pod_templates(manifests):
    built = subprocess.check_output([tool("kustomize"), "build", CHECKOUT / "deploy/kubernetes" / manifests])
    return [one["spec"]["template"] for one in yaml.safe_load_all(built) if one["kind"] == "StatefulSet"]


def join(node, host, family, number):
    """The other family is as a cluster leaves it: IPv6 switched off, or IPv4 on loopback alone."""
    if family == "IPv4":
        subprocess.run([*host.prefix, "sh", "-c", "echo 1 > /proc/sys/net/ipv6/conf/all/disable_ipv6"], check=True)
    node.ip(f"link add pod{number} master pods up type veth peer name eth0 netns {host.name}")
    address = ADDRESSES[family].format(number) + ("/24" if family == "IPv4" else "/64 nodad")
    host.ip(f"address add {address} dev eth0", "link set eth0 up")


@pytest.mark.parametrize("family", ADDRESSES)
@pytest.mark.parametrize("manifests", ["base", "overlays/split"])
async def test_the_pods_pass_their_probes_and_serve(tmp_path, manifests, family):
    model = save(tiny_llama(), tmp_path / "model")
    pods = pod_templates(manifests)
    numbers = {pod["metadata"]["labels"]["app.kubernetes.io/component"]: n for n, pod in enumerate(pods, start=2)}
    addresses = {name: ADDRESSES[family].format(number) for name, number in numbers.items()}
    names = [
        f"{address} samebit-{name.replace('server', 'tokenizer-manager')}\n" for name, address in addresses.items()
    ]
    (tmp_path / "hosts").write_text("".join(names))
    with_names = ["bwrap", "--die-with-parent", "--dev-bind", "/", "/", "--ro-bind", tmp_path / "hosts", "/etc/hosts"]
    with contextlib.ExitStack() as stack:
        node, outsider = stack.enter_context(Host("node")), stack.enter_context(Host("client"))
        node.ip("link add pods up type bridge")
        join(node, outsider, family, 1)
        for pod, (name, number) in zip(pods, numbers.items(), strict=True):
            join(node, host := stack.enter_context(Host(name)), family, number)
            arguments = [word.replace("$(MODEL)", str(model)) for word in pod["spec"]["containers"][0]["args"]]
            env = os.environ | {"SAMEBIT_RING_SECRET": SECRET}
            stack.enter_context(running([*host.prefix, *with_names, *LAUNCH, *arguments], env=env))
        stack.enter_context(outsider.visited())
        for name, address in addresses.items():
            async with aiohttp.ClientSession(URL.build(scheme="http", host=address, port=30000)) as client:
                await asyncio.wait_for(until_status(client, "/ready", 200), 60)
                if name == "server":
                    answer = await whole(client, prompt="Sea", max_tokens=3, ignore_eos=True)
        assert answer["usage"]["completion_tokens"] == 3
