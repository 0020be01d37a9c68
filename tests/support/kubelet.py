"""Runs pods as they are in the API: each with its own address, user, read-only root, volumes and probes."""

import asyncio
import base64
import contextlib
import json
import re
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import aiohttp
import psutil

from support.client import until_status
from support.cluster import NODE_ADDRESS
from support.network import Host
from support.server import running


class Pod:
    def __init__(self, manifest, number):
        self.name, self.labels, self.spec = (
            manifest["metadata"]["name"],
            manifest["metadata"]["labels"],
            manifest["spec"],
        )
        [self.container] = self.spec["containers"]
        self.number, self.address = number, f"192.0.2.{number}"
        self.ports = {port["name"]: port["containerPort"] for port in self.container["ports"]}
        self.pre_stop = (
            self.container["lifecycle"]["preStop"]["sleep"]["seconds"] if "lifecycle" in self.container else 0
        )
        self.server = None

    def is_selected_by(self, labels):
        return labels.items() <= self.labels.items()

    def client(self, key=None, port="http"):
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        return aiohttp.ClientSession(f"http://{self.address}:{self.ports[port]}", headers=headers)

    async def passes(self, probe):
        target = self.container[f"{probe}Probe"]["httpGet"]
        async with self.client(port=target["port"]) as client:
            await until_status(client, target["path"], 200)

    def signal(self, number):
        """To its process 1."""
        if self.server.process.poll() is not None:  # its id may be another's by now
            return
        with contextlib.suppress(psutil.NoSuchProcess):
            for child in psutil.Process(self.server.process.pid).children():
                child.send_signal(number)


class Kubelet(contextlib.ExitStack):
    def __init__(self, cluster, manifests, image, cached):
        """`cached` is a model's folder in Hugging Face's cache. The pods have no way to download it."""
        super().__init__()
        self.pods = {name: Pod(manifest, number) for number, (name, manifest) in enumerate(manifests.items(), start=2)}
        self._cluster, self._image, self._cached = cluster, image, cached
        self._configs, self._secrets, self._services = map(cluster.get, ["configmaps", "secrets", "services"])
        self._folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        names = [f"{pod.address} {name}" for name in self._services for pod in self.behind(name)]
        (self._folder / "hosts").write_text("\n".join(["127.0.0.1 localhost", *names, ""]))

    def behind(self, service):
        """Without kube-proxy a Service is just a name for its pods, so it must not change the port."""
        spec = self._services[service]["spec"]
        pods = [pod for pod in self.pods.values() if pod.is_selected_by(spec["selector"])]
        assert pods and all(pod.ports[port["targetPort"]] == port["port"] for pod in pods for port in spec["ports"])
        return pods

    def start(self, pod):
        binding = {"apiVersion": "v1", "kind": "Binding", "metadata": {"name": pod.name}, "target": {"name": "node"}}
        self._cluster.kubectl("create", "-f", "-", given=json.dumps(binding))
        host, wire = self.enter_context(Host(pod.name)), f"pod{pod.number}"
        self._cluster.node.ip(f"link add {wire} master pods up type veth peer name eth0 netns {host.name}")
        self.callback(self._cluster.node.ip, f"link delete {wire}")
        host.ip(f"address add {pod.address}/24 dev eth0", "link set eth0 up")

        env, user = self._environment(pod), pod.spec["securityContext"]
        assert self._image.settings["USER"] == f"{user['runAsUser']}:{user['runAsGroup']}"
        sandbox = self._image.sandbox(writable=not pod.container["securityContext"]["readOnlyRootFilesystem"])
        as_user = ["setpriv", f"--reuid={user['runAsUser']}", f"--regid={user['runAsGroup']}", "--clear-groups"]
        words = pod.container["command"] + pod.container["args"]
        command = [re.sub(r"\$\((\w+)\)", lambda variable: env[variable[1]], word) for word in words]
        sandbox += ["--unshare-uts", "--hostname", pod.name, *self._mounts(pod), "--as-pid-1"]
        arguments = [*host.prefix, *sandbox, *as_user, *command]
        pod.server = self.enter_context(running(arguments, env=env))
        self.callback(pod.signal, signal.SIGKILL)

    async def start_all(self):
        for pod in self.pods.values():
            self.start(pod)
        await asyncio.gather(*map(self._probe, self.pods.values()))

    async def delete(self, pod):
        """Returns its exit status."""
        await asyncio.to_thread(self._cluster.kubectl, "delete", "pod", pod.name, "--wait=false")
        await asyncio.sleep(pod.pre_stop)
        return await self.stop(pod)

    async def stop(self, pod):
        """The end of `delete`, for a pod that nothing is being routed to."""
        pod.signal(signal.SIGTERM)
        seconds = pod.spec["terminationGracePeriodSeconds"] - pod.pre_stop
        return await asyncio.to_thread(pod.server.process.wait, seconds)

    def report(self, pod, ready):
        status = {"phase": "Running", "podIP": pod.address, "conditions": [{"type": "Ready", "status": str(ready)}]}
        self._cluster.kubectl("patch", "pod", pod.name, "--subresource=status", "-p", json.dumps({"status": status}))

    async def _probe(self, pod):
        for probe in "startup", "liveness", "readiness":
            await pod.passes(probe)
        self.report(pod, ready=True)

    def _environment(self, pod):
        env = self._image.env | {"KUBERNETES_SERVICE_HOST": NODE_ADDRESS, "KUBERNETES_SERVICE_PORT": "6443"}
        for source in pod.container.get("envFrom", []):
            env |= self._configs[source["configMapRef"]["name"]]["data"]
        for variable in pod.container["env"]:
            match variable["valueFrom"]:
                case {"secretKeyRef": {"name": name, "key": key, **rest}}:
                    if key in self._secrets[name]["data"] or not rest.get("optional"):
                        env[variable["name"]] = base64.b64decode(self._secrets[name]["data"][key]).decode()
                case {"fieldRef": {"fieldPath": "metadata.namespace"}}:
                    env[variable["name"]] = "samebit"
                case unknown:
                    raise NotImplementedError(unknown)
        return env

    def _mounts(self, pod):
        mounts, volumes = (
            ["--ro-bind", self._folder / "hosts", "/etc/hosts"],
            {v["name"]: v for v in pod.spec["volumes"]},
        )
        for mount in pod.container["volumeMounts"]:
            folder, volume = Path(tempfile.mkdtemp(dir=self._folder)), volumes[mount["name"]]
            if "persistentVolumeClaim" in volume:
                shutil.copytree(self._cached, folder / ".cache/huggingface/hub" / self._cached.name, symlinks=True)
            elif "projected" in volume:
                token = self._cluster.kubectl("create", "token", pod.spec["serviceAccountName"])
                files = {
                    "token": token.strip(),
                    "namespace": "samebit",
                    "ca.crt": self._cluster.certificate.read_text(),
                }
                for name, text in files.items():
                    (folder / name).write_text(text)
                mounts += ["--tmpfs", "/var/run/secrets", "--dir", Path(mount["mountPath"]).parent]
            subprocess.run(["chown", "-R", str(pod.spec["securityContext"]["runAsUser"]), folder], check=True)
            mounts += ["--bind", folder, mount["mountPath"]]
        return mounts
