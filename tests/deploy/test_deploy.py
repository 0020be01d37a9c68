"""deploy/ for real: the Dockerfile's steps, each overlay in a real API server, and its pods run as they are written."""

import asyncio
import json
import re
import shutil
import subprocess
from pathlib import Path

import aiohttp
import pytest
import yaml

from samebit.config.settings import Settings
from samebit.engine import prepare_model

from support.client import COMPLETIONS, until_status, whole
from support.cluster import SECRETS, Cluster, tool
from support.image import CHECKOUT, build
from support.kubelet import Kubelet
from support.load import bits, routed_requests, spread, under_load
from support.models import SMOL
from support.network import needs_root
from support.server import launch, running

pytestmark = [pytest.mark.slow, needs_root]
MONITORING = CHECKOUT / "deploy/monitoring"
OVERLAYS = sorted(path.name for path in (CHECKOUT / "deploy/kubernetes/overlays").iterdir())
REQUESTS = routed_requests(SMOL)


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
            own = [one["spec"] for one in policies if pod.is_selected_by(one["spec"]["podSelector"]["matchLabels"])]
            assert port["targetPort"] in {
                one["port"] for spec in own for rule in spec["ingress"] for one in rule["ports"]
            }
    for budget in cluster.get("poddisruptionbudgets").values():
        assert sum(pod.is_selected_by(budget["spec"]["selector"]["matchLabels"]) for pod in kubelet.pods.values()) > 1
    for pod in kubelet.pods.values():
        [drain] = re.findall(r"--(?:drain-timeout|shutdown-grace-period-secs)=(\d+)", " ".join(pod.container["args"]))
        pause = pod.container["lifecycle"]["preStop"]["sleep"]["seconds"]
        assert pod.spec["terminationGracePeriodSeconds"] > pause + int(drain)


async def answers(pod):
    async with pod.client(SECRETS["api-key"]) as client:
        return [await bits(client, *request) for request in REQUESTS]


async def on_one_server(model, *flags):
    with launch(model, "--served-model-name", SMOL, *flags) as server:
        async with server.client() as client:
            return [await bits(client, *request) for request in REQUESTS]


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
    assert answer["choices"][0]["text"] == " Paris" and await kubelet.delete(pod) == 0
    lines = [json.loads(line) for line in pod.server.log.read_text().splitlines() if "samebit is ready at" not in line]
    assert lines[-1]["response_id"] == answer["id"]
    assert 'violates PodSecurity "restricted' in (refused := cluster.attempt("run", "plain", "--image=a")).stderr
    assert refused.returncode == 1


@overlay("fleet")
async def test_the_router_finds_the_replicas_prometheus_sees_them_work_and_deleting_one_loses_nothing(
    cluster, kubelet, tmp_path
):
    await kubelet.start_all()
    [router], (first, second) = kubelet.behind("samebit-router"), kubelet.behind("samebit")
    expected = await answers(first)
    async with router.client(SECRETS["api-key"]) as client, router.client() as stranger:
        await until_status(client, "/readiness", 200, '"healthy_workers":2')
        assert (await stranger.post(COMPLETIONS, json=REQUESTS[0][1])).status == 401
        async with first.client(SECRETS["admin-api-key"]) as one, second.client(SECRETS["admin-api-key"]) as other:
            await spread(client, [one, other], REQUESTS)
        async with under_load(client, REQUESTS, expected) as more:
            await check_monitoring(cluster, tmp_path)
            await more(8)
            assert await kubelet.delete(second) == 0
            await more(16)
        await until_status(client, "/readiness", 200, '"total_workers":1')
    assert '"status": 200' in second.server.log.read_text()
    assert await kubelet.delete(router) == 0


async def check_monitoring(cluster, folder):
    config = yaml.safe_load((MONITORING / "prometheus.yaml").read_text())
    config["global"] = dict.fromkeys(config["global"], "1s")
    config["rule_files"] = [str(MONITORING / name) for name in config["rule_files"]]
    config["scrape_configs"][0]["kubernetes_sd_configs"][0]["kubeconfig_file"] = str(cluster.kubeconfig)
    (folder / "prometheus.yaml").write_text(yaml.safe_dump(config))
    command = [tool("prometheus"), f"--config.file={folder}/prometheus.yaml", "--web.listen-address=127.0.0.1:9090"]
    with running(command):
        async with aiohttp.ClientSession("http://127.0.0.1:9090") as client:
            await until_status(client, "/-/ready", 200)

            async def query(text):
                answer = await (await client.get("/api/v1/query", params={"query": text})).json()
                assert answer["status"] == "success", answer
                return [series for series in answer["data"]["result"] if series["value"][1] != "NaN"]

            async with asyncio.timeout(120):
                while len(await query("increase(vllm:request_success_total[1m]) > 2")) < 2:  # noqa: ASYNC110
                    await asyncio.sleep(0.5)
            assert {series["metric"]["pod"] for series in await query("up == 1")} == {"samebit-0", "samebit-1"}
            for text in [*dashboard_queries(), *autoscaler_queries(cluster)]:
                assert await query(text), text
            rules = (await (await client.get("/api/v1/rules")).json())["data"]["groups"][0]["rules"]
            assert {rule["health"] for rule in rules} == {"ok"}
            for selector in re.findall(r"\w+:\w+(?:\{.*?\})?", " ".join(rule["query"] for rule in rules)):
                assert await query(selector), selector
            assert not [rule["name"] for rule in rules if rule["state"] != "inactive" and "Not" not in rule["name"]]


def dashboard_queries():
    dashboard = json.loads((MONITORING / "dashboard.json").read_text())
    texts = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    for variable in dashboard["templating"]["list"][1:]:
        selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        texts.append(f'{selector} and {{{label}!=""}}')
    values = {"$namespace": "samebit", "$pod": ".*", "$__rate_interval": "1m"}
    return [re.sub(r"\$\w+", lambda variable: values[variable[0]], text) for text in texts]


def autoscaler_queries(cluster):
    """What prometheus-adapter would ask, for each metric that the autoscaler names."""
    [rule] = yaml.safe_load((MONITORING / "adapter.yaml").read_text())["rules"]["custom"]
    yield rule["seriesQuery"]
    for metric in cluster.get("hpa")["samebit"]["spec"]["metrics"]:
        captured = metric["pods"]["metric"]["name"].removeprefix(rule["name"]["as"].removesuffix("${1}"))
        series = rule["name"]["matches"].strip("^$").replace("(.*)", captured)
        yield f'{rule["seriesQuery"][:-1]}, __name__="{series}"}}'
        values = {"Series": series, "GroupBy": "pod", "LabelMatchers": 'namespace="samebit",pod="samebit-0"'}
        yield re.sub(r"<<\.(\w+)>>", lambda name, values=values: values[name[1]], rule["metricsQuery"])


@overlay("gpu")
async def test_a_gpu_replica_gets_as_far_as_the_missing_card(kubelet):
    kubelet.start(pod := kubelet.behind("samebit")[0])
    assert f"--tp-size={pod.container['resources']['limits']['nvidia.com/gpu']}" in pod.container["args"]
    assert await asyncio.to_thread(pod.server.process.wait, 120) == 1
    assert re.search("Triton|CUDA build|no GPU", json.loads(pod.server.log.read_text().splitlines()[-1])["message"])


@overlay("split")
async def test_the_roles_find_each_other_by_their_services_and_give_the_bits_of_one_server(kubelet, model):
    await kubelet.start_all()
    [manager] = kubelet.behind("samebit")
    assert await answers(manager) == await on_one_server(model)
    assert await asyncio.gather(*map(kubelet.delete, kubelet.pods.values())) == [0] * 3


def test_the_docs_own_overlay_builds(tmp_path):
    shutil.copytree(CHECKOUT / "deploy", tmp_path / "deploy")
    (mine := tmp_path / "mine").mkdir()
    [example] = re.findall("```yaml\n(.*?)```", (CHECKOUT / "docs/deploy.md").read_text(), re.DOTALL)
    (mine / "kustomization.yaml").write_text(example)
    built = {
        one["kind"]: one for one in yaml.safe_load_all(subprocess.check_output([tool("kubectl"), "kustomize", mine]))
    }
    [container] = built["StatefulSet"]["spec"]["template"]["spec"]["containers"]
    assert (container["image"], container["args"][-1]) == ("registry.example.com/samebit:cpu", "--context-length=512")
    assert container["envFrom"][0]["configMapRef"]["name"] == built["ConfigMap"]["metadata"]["name"]
    assert built["ConfigMap"]["data"] == {"MODEL": "openai-community/gpt2"}


def test_the_images_own_command_takes_a_models_flags(image):
    command = [*image.sandbox(writable=False), *json.loads(image.settings["ENTRYPOINT"]), "--model-path", "/nowhere"]
    result = subprocess.run([*command, "--port", "0"], env=image.env, capture_output=True, text=True)
    assert (result.returncode, "/nowhere is not a folder" in result.stderr) == (1, True)
