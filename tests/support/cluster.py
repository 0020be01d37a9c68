"""A real control plane on a host of its own: etcd, kube-apiserver, and the controllers that make pods."""

import contextlib
import json
import shutil
import subprocess
import time

from support.image import CHECKOUT
from support.network import Host
from support.server import running

TOOLS = CHECKOUT / "build/cluster/bin"
NODE_ADDRESS = "192.0.2.1"
SECRETS = {
    "api-key": "the user's key",
    "admin-api-key": "the admin's key",
    "ring-secret": "a secret for the whole ring",
}
_CONTROLLERS = "statefulset,deployment,replicaset,disruption,serviceaccount,root-ca-cert-publisher"


def tool(name):
    path = shutil.which(name, path=TOOLS) or shutil.which(name)
    assert path, f"there is no {name}; see CONTRIBUTING.md"
    return path


def eventually(find, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := find()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.2)
    return found


class Cluster(contextlib.ExitStack):
    """This thread moves to its host, from where the pods can be reached."""

    def __init__(self, folder):
        super().__init__()
        self.node = Host("node")
        self.kubeconfig, self.certificate = folder / "kubeconfig", folder / "apiserver.crt"
        self._folder = folder

    def start(self):
        self.enter_context(self.node)
        self.node.ip("link add pods type bridge", f"address add {NODE_ADDRESS}/24 dev pods", "link set pods up")
        self.enter_context(self.node.visited())
        key, tokens = self._folder / "accounts.key", self._folder / "tokens.csv"
        subprocess.run(["openssl", "genrsa", "-out", key], check=True, capture_output=True)
        tokens.write_text("admin,admin,1,system:masters")
        self.kubeconfig.write_text(json.dumps(self._config()))
        self._run("etcd", data_dir=self._folder / "etcd")
        self._run(
            "kube-apiserver", etcd_servers="http://127.0.0.1:2379", cert_dir=self._folder, token_auth_file=tokens,
            advertise_address=NODE_ADDRESS, authorization_mode="RBAC", service_cluster_ip_range="198.51.100.0/24",
            service_account_key_file=key, service_account_signing_key_file=key, service_account_issuer="https://cluster",
        )  # fmt: skip
        eventually(lambda: self.attempt("get", "--raw", "/readyz").returncode == 0)
        self._run(
            "kube-controller-manager", kubeconfig=self.kubeconfig, controllers=_CONTROLLERS, leader_elect="false",
            secure_port=0, root_ca_file=self.certificate, flex_volume_plugin_dir=self._folder,
        )  # fmt: skip
        return self

    def attempt(self, *arguments, given=None):
        command = [tool("kubectl"), "--kubeconfig", self.kubeconfig, "--cache-dir", self._folder / "cache", *arguments]
        return subprocess.run(command, input=given, capture_output=True, text=True)

    def kubectl(self, *arguments, given=None):
        """A warning fails too. That is all that a workload gets for a pod that will be refused."""
        result = self.attempt(*arguments, given=given)
        assert (result.returncode, result.stderr) == (0, ""), result.stderr
        return result.stdout

    def get(self, kind):
        items = json.loads(self.kubectl("get", kind, "-o", "json"))["items"]
        return {item["metadata"]["name"]: item for item in items}

    def may_evict(self, name):
        """As for a node's drain, but the pod stays."""
        eviction = json.dumps({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}})
        path = f"/api/v1/namespaces/samebit/pods/{name}/eviction?dryRun=All"
        result = self.attempt("create", "--raw", path, "-f", "-", given=eviction)
        assert result.returncode == 0 or "disruption budget" in result.stderr, result.stderr
        return result.returncode == 0

    @contextlib.contextmanager
    def applied(self, overlay):
        """As docs/deploy.md has it. Yields the pods that the controllers make."""
        built = subprocess.check_output([tool("kustomize"), "build", CHECKOUT / "deploy/kubernetes/overlays" / overlay])
        self.kubectl("apply", "--validate=strict", "-f", "-", given=built.decode())
        self.kubectl("create", "secret", "generic", "samebit", *(f"--from-literal={k}={v}" for k, v in SECRETS.items()))
        try:
            for scaler in self.get("hpa").values():  # as its controller would
                target = scaler["spec"]["scaleTargetRef"]
                self.kubectl(
                    "scale", f"{target['kind']}/{target['name']}", f"--replicas={scaler['spec']['minReplicas']}"
                )
            count = sum(one["spec"]["replicas"] for kind in ("sts", "deploy") for one in self.get(kind).values())
            yield eventually(lambda: len(pods := self.get("pods")) == count and pods)
        finally:
            for kinds in "sts,deploy,hpa,pdb,netpol,svc,secret,role,rolebinding,controllerrevision", "rs", "pods":
                self.attempt("delete", kinds, "--all", "--force", "--grace-period=0", "--wait=false")

    def _run(self, name, **flags):
        self.enter_context(running([tool(name), *(f"--{k.replace('_', '-')}={v}" for k, v in flags.items())]))

    def _config(self):
        server = {"server": "https://127.0.0.1:6443", "insecure-skip-tls-verify": True}
        return {
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": "admin"}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test", "namespace": "samebit"}}],
            "current-context": "test",
        }
