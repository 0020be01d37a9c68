"""deploy/ for real: the Dockerfile's steps, each overlay in a real API server, and its pods run as they are written."""

import asyncio
import contextlib
import itertools
import json
import re
import shutil
import signal
import subprocess
from pathlib import Path

import aiohttp
import pytest
import yaml

from samebit.config.settings import Settings
from samebit.engine import prepare_model

from support.client import COMPLETIONS, metrics, until_metric, until_status, whole
from support.cluster import SECRETS, Cluster, eventually, tool
from support.image import CHECKOUT, build
from support.kubelet import Kubelet
from support.load import bits, routed_requests, spread, under_load
from support.models import SMOL
from support.network import needs_root
from support.server import launch, running

pytestmark = [pytest.mark.slow, needs_root]
MONITORING = CHECKOUT / "deploy/monitoring"
OVERLAYS = sorted(path.name for path in (CHECKOUT / "deploy/kubernetes/overlays").iterdir())
# A decode replica computes a short prompt itself.
LONG = {"model": SMOL, "prompt": "The tide had been out. " * 16, "max_tokens": 8, "logprobs": 2, "seed": 1}
REQUESTS = [*routed_requests(SMOL), (COMPLETIONS, LONG)]


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    """torch comes from wherever pip is set up to find it, as in the Makefile."""
    return build(tmp_path_factory.mktemp("image"), TORCH_INDEX="")


@pytest.fixture(scope="module")
def model():
    return Path(prepare_model(Settings(model_path=SMOL)).folder)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, image, model):
    """After the other two, since its host has no way to the network."""
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster.start()


@pytest.fixture(scope="module")
def one_servers_answers(model):
    async def ask(server):
        async with server.client() as client:
            return [await bits(client, *request) for request in REQUESTS]

    with launch(model, "--served-model-name", SMOL) as server:
        return asyncio.run(ask(server))


@pytest.fixture
def kubelet(request, cluster, image, model):
    with cluster.applied(request.param) as pods, Kubelet(cluster, pods, image, model.parents[1]) as kubelet:
        check_what_cannot_run_here(cluster, kubelet)
        yield kubelet


def overlay(name):
    return pytest.mark.parametrize("kubelet", [name], indirect=True)


def check_what_cannot_run_here(cluster, kubelet):
    """Nothing here enforces a network policy or a grace period, or leaves a pod that is not ready out of a Service."""
    policies, services = cluster.get("networkpolicies").values(), cluster.get("services")
    for name, service in services.items():
        [port] = service["spec"]["ports"]
        assert service["spec"].get("publishNotReadyAddresses", False) == (port["name"] == "ring")
        for pod in kubelet.behind(name):
            assert pod.pre_stop or port["name"] == "ring"
    for budget in cluster.get("poddisruptionbudgets").values():
        assert sum(pod.is_selected_by(budget["spec"]["selector"]["matchLabels"]) for pod in kubelet.pods.values()) > 1
    for pod in kubelet.pods.values():
        own = [one["spec"] for one in policies if pod.is_selected_by(one["spec"]["podSelector"]["matchLabels"])]
        assert pod.ports.keys() <= {one["port"] for spec in own for rule in spec["ingress"] for one in rule["ports"]}
        [drain] = re.findall(r"--(?:drain-timeout|shutdown-grace-period-secs)=(\d+)", " ".join(pod.container["args"]))
        assert pod.spec["terminationGracePeriodSeconds"] > pod.pre_stop + int(drain)


async def answers(pod):
    async with pod.client(SECRETS["api-key"]) as client:
        return [await bits(client, *request) for request in REQUESTS]


def check_that_no_eviction_takes_the_last_replica(cluster, kubelet):
    """One may go while all are ready. With none ready, as when the manager is away, they still hold the updates."""
    replicas = [pod for pod in kubelet.pods.values() if pod not in kubelet.behind("samebit")]

    def evictable(ready):
        for pod in replicas:
            kubelet.report(pod, pod in ready)
        counts = {"currentHealthy": len(ready), "expectedPods": len(replicas)}
        eventually(lambda: counts.items() <= cluster.get("pdb")["samebit"]["status"].items())
        return [pod for pod in replicas if cluster.may_evict(pod.name)]

    assert evictable(ready=replicas) == replicas
    assert evictable(ready=replicas[:-1]) == replicas[-1:]
    assert evictable(ready=[]) == []


def test_each_overlay_is_run_below():
    assert re.findall(r'^@overlay\("(\w+)"\)', Path(__file__).read_text(), re.MULTILINE) == OVERLAYS


@overlay("cpu")
async def test_a_replica_serves_with_its_keys_and_the_namespace_refuses_a_pod_that_is_not_restricted(cluster, kubelet):
    pod, _ = kubelet.behind("samebit")
    kubelet.start(pod)
    for probe in "startup", "liveness", "readiness":
        await pod.passes(probe)
    for key, statuses in (None, [401, 401]), (SECRETS["api-key"], [200, 403]), (SECRETS["admin-api-key"], [200, 200]):
        async with pod.client(key) as client:
            assert [(await client.get(path)).status for path in ("/v1/models", "/flush_cache")] == statuses
    async with pod.client(SECRETS["api-key"]) as client:
        answer = await whole(client, prompt="The capital of France is", max_tokens=1, temperature=0)
    assert answer["choices"][0]["text"] == " Paris" and await kubelet.stop(pod) == 0
    lines = [json.loads(line) for line in pod.server.log.read_text().splitlines() if "samebit is ready at" not in line]
    assert lines[-1]["response_id"] == answer["id"]
    assert 'violates PodSecurity "restricted' in (refused := cluster.attempt("run", "plain", "--image=a")).stderr
    assert refused.returncode == 1


@overlay("disaggregated")
async def test_prefill_and_decode_give_the_bits_of_one_server_while_one_pod_is_deleted_and_another_killed(
    cluster, kubelet, one_servers_answers, tmp_path
):
    check_that_no_eviction_takes_the_last_replica(cluster, kubelet)
    await kubelet.start_all()
    [manager], prefill = kubelet.behind("samebit"), kubelet.pods["samebit-replica-prefill-0"]
    async with prometheus(cluster, tmp_path) as monitor, manager.client(SECRETS["admin-api-key"]) as client:

        async def counted(name):
            return (await metrics(client))[f"samebit:{name}_total"].value

        assert await answers(manager) == one_servers_answers
        async with under_load(client, REQUESTS, one_servers_answers) as more:
            await check_monitoring(monitor, cluster, kubelet)
            assert await counted("transferred_tokens") > 0 and await counted("transfer_failures") == 0
            assert await kubelet.delete(await paused_with_work(client, kubelet)) == 0
            await whole(client, "/continue_generation")
            await more(8)
            assert await counted("moved_choices") > 0 and await counted("replica_losses") == 0
            prefill.signal(signal.SIGKILL)
            await until_metric(client, "samebit:replica_losses_total", 1)
            await more(8)
    left = [pod for pod in kubelet.pods.values() if pod.server.process.poll() is None]
    assert await asyncio.gather(*map(kubelet.stop, left)) == [0] * 2


async def paused_with_work(client, kubelet):
    """A decode pod that has choices. The pause keeps them from ending before it goes."""
    async with asyncio.timeout(60):
        while True:
            await whole(client, "/pause_generation", mode="in_place")
            text = await (await client.get("/metrics")).text()
            if busy := re.search(r'replica_\w+_choices\{.*replica="(.*decode-\d):\d+".*\} [1-9]', text):
                return kubelet.pods[busy[1]]
            await whole(client, "/continue_generation")
            await asyncio.sleep(0.1)


@overlay("fleet")
async def test_the_router_finds_the_replicas_prometheus_sees_them_work_and_deleting_one_loses_nothing(
    cluster, kubelet, tmp_path
):
    await kubelet.start_all()
    [router], (first, second) = kubelet.behind("samebit-router"), kubelet.behind("samebit")
    async with (
        prometheus(cluster, tmp_path) as monitor,
        router.client(SECRETS["api-key"]) as client,
        router.client() as stranger,
    ):
        expected = await answers(first)
        await until_status(client, "/readiness", 200, '"healthy_workers":2')
        assert (await stranger.post(COMPLETIONS, json=REQUESTS[0][1])).status == 401
        async with first.client(SECRETS["admin-api-key"]) as one, second.client(SECRETS["admin-api-key"]) as other:
            await spread(client, [one, other], REQUESTS)
        async with under_load(client, REQUESTS, expected) as more:
            await check_monitoring(monitor, cluster, kubelet)
            await more(8)
            assert await kubelet.delete(second) == 0
            await more(16)
        await until_status(client, "/readiness", 200, '"total_workers":1')
    assert '"status": 200' in second.server.log.read_text()
    assert await kubelet.stop(router) == 0


@contextlib.asynccontextmanager
async def prometheus(cluster, folder):
    """Yields its client at once. It takes some seconds to find the pods, in which the test can do other things."""
    config = yaml.safe_load((MONITORING / "prometheus.yaml").read_text())
    config["global"] = dict.fromkeys(config["global"], "1s")
    config["rule_files"] = [str(MONITORING / name) for name in config["rule_files"]]
    config["scrape_configs"][0]["kubernetes_sd_configs"][0]["kubeconfig_file"] = str(cluster.kubeconfig)
    (folder / "prometheus.yaml").write_text(yaml.safe_dump(config))
    command = [tool("prometheus"), f"--config.file={folder}/prometheus.yaml", "--web.listen-address=127.0.0.1:9090"]
    with running(command):
        async with aiohttp.ClientSession("http://127.0.0.1:9090") as client:
            yield client


async def check_monitoring(client, cluster, kubelet):
    async def query(text):
        answer = await (await client.get("/api/v1/query", params={"query": text})).json()
        assert answer["status"] == "success", answer
        return [series["metric"] for series in answer["data"]["result"] if series["value"][1] != "NaN"]

    servers = {pod.name for pod in kubelet.behind("samebit")}
    replicas = [f"{pod.name}:{pod.ports['http']}" for pod in kubelet.pods.values() if "-replica-" in pod.name]
    await until_status(client, "/-/ready", 200)
    async with asyncio.timeout(120):
        while len(await query("increase(vllm:request_success_total[1m]) > 2")) < len(servers):  # noqa: ASYNC110
            await asyncio.sleep(0.5)
    assert {labels["pod"] for labels in await query("up == 1")} == servers
    rules = (await (await client.get("/api/v1/rules")).json())["data"]["groups"][0]["rules"]
    assert {rule["health"] for rule in rules} == {"ok"}
    assert not [rule["name"] for rule in rules if rule["state"] != "inactive" and "Not" not in rule["name"]]
    selectors = re.findall(r"\w+:\w+(?:\{.*?\})?", " ".join(rule["query"] for rule in rules))
    for replica in replicas or [".*"]:
        for text in [*selectors, *dashboard_queries(replica)]:
            needs_replicas = re.search("samebit:(replica|moved|crashing|transfer)", text)
            assert bool(await query(text)) == bool(replicas or not needs_replicas), text
    for text in autoscaler_queries(cluster, kubelet):
        assert len(await query(text)) == 1, text


def dashboard_queries(replica):
    dashboard = json.loads((MONITORING / "dashboard.json").read_text())
    panels = [panel for one in dashboard["panels"] for panel in one.get("panels", [one])]
    texts = [target["expr"] for panel in panels for target in panel["targets"]]
    for variable in dashboard["templating"]["list"][1:]:
        selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        texts.append(f'{selector} and {{{label}!=""}}')
    values = {"$namespace": "samebit", "$pod": ".*", "$replica": replica, "$__rate_interval": "1m"}
    return [re.sub(r"\$\w+", lambda variable: values[variable[0]], text) for text in texts]


def autoscaler_queries(cluster, kubelet):
    """What prometheus-adapter would ask, for each metric of each autoscaler and each of its pods."""
    for scaler in cluster.get("hpa").values():
        pods = [name for name in kubelet.pods if name.rpartition("-")[0] == scaler["spec"]["scaleTargetRef"]["name"]]
        assert pods
        for metric, pod in itertools.product(scaler["spec"]["metrics"], pods):
            rule, series = adapters_rule(metric["pods"]["metric"]["name"])
            labels = {target["resource"]: label for label, target in rule["resources"]["overrides"].items()}
            matchers = f'{labels["namespace"]}="samebit",{labels["pod"]}="{pod}"'
            yield f'{rule["seriesQuery"][:-1]}, __name__="{series}", {matchers}}}'
            values = {"Series": series, "GroupBy": labels["pod"], "LabelMatchers": matchers}
            yield re.sub(r"<<\.(\w+)>>", lambda name, values=values: values[name[1]], rule["metricsQuery"])


def adapters_rule(metric):
    """The one that offers it, and the series that it is made from."""
    found = []
    for rule in yaml.safe_load((MONITORING / "adapter.yaml").read_text())["rules"]["custom"]:
        captured = metric.removeprefix(rule["name"]["as"].removesuffix("${1}"))
        series = rule["name"]["matches"].strip("^$").replace("(.*)", captured)
        if re.fullmatch(re.search('__name__=~"(.*?)"', rule["seriesQuery"])[1], series):
            found.append((rule, series))
    [one] = found
    return one


@overlay("gpu")
async def test_a_gpu_replica_gets_as_far_as_the_missing_card(kubelet):
    kubelet.start(pod := kubelet.behind("samebit")[0])
    assert f"--tp-size={pod.container['resources']['limits']['nvidia.com/gpu']}" in pod.container["args"]
    assert await asyncio.to_thread(pod.server.process.wait, 120) == 1
    assert re.search("Triton|CUDA build|no GPU", json.loads(pod.server.log.read_text().splitlines()[-1])["message"])


@overlay("replicas")
def test_a_nodes_drain_leaves_a_replica(cluster, kubelet):
    """Its pods are those of `disaggregated` but for one flag, so they are not started."""
    check_that_no_eviction_takes_the_last_replica(cluster, kubelet)


@overlay("split")
async def test_the_roles_find_each_other_by_their_services_and_give_the_bits_of_one_server(
    kubelet, one_servers_answers
):
    await kubelet.start_all()
    [manager] = kubelet.behind("samebit")
    assert await answers(manager) == one_servers_answers
    assert await asyncio.gather(*map(kubelet.stop, kubelet.pods.values())) == [0] * 3


def test_the_docs_own_overlay_builds(tmp_path):
    shutil.copytree(CHECKOUT / "deploy", tmp_path / "deploy")
    (mine := tmp_path / "mine").mkdir()
    [example] = re.findall("```yaml\n(.*?)```", (CHECKOUT / "docs/deploy.md").read_text(), re.DOTALL)
    (mine / "kustomization.yaml").write_text(example)
    built = list(yaml.safe_load_all(subprocess.check_output([tool("kubectl"), "kustomize", mine])))
    [config] = [one for one in built if one["kind"] == "ConfigMap"]
    assert config["data"] == {"MODEL": "openai-community/gpt2"}
    manager, replica = [one["spec"]["template"]["spec"] for one in built if one["kind"] == "StatefulSet"]
    for container in manager["containers"] + replica["containers"]:
        assert container["image"] == "registry.example.com/samebit:cpu"
        assert container["args"][-1] == "--context-length=512"
        assert container["envFrom"][0]["configMapRef"]["name"] == config["metadata"]["name"]


def test_the_images_own_command_takes_a_models_flags(image):
    command = [*image.sandbox(writable=False), *json.loads(image.settings["ENTRYPOINT"]), "--model-path", "/nowhere"]
    result = subprocess.run([*command, "--port", "0"], env=image.env, capture_output=True, text=True)
    assert (result.returncode, "/nowhere is not a folder" in result.stderr) == (1, True)
