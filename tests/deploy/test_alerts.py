"""promtool on the alerts: each is quiet on a healthy fleet, and fires on the series that it is for."""

import subprocess

import pytest
import yaml

from support.cluster import tool
from support.image import CHECKOUT

pytestmark = pytest.mark.slow
RULES = CHECKOUT / "deploy/monitoring/alerts.yaml"
HEALTHY = {
    "up{}": "1+0x60",
    "samebit:ready{}": "1+0x60",
    "samebit:paused{}": "0+0x60",
    'samebit:arithmetic_info{dtype="float32",kernels="avx2"}': "1+0x60",
    'samebit:arithmetic_info{dtype="float32",kernels="neon"}': "1+0x60",
    'samebit:request_errors_total{cause="invalid"}': "0+9x60",
    'samebit:request_errors_total{cause="internal"}': "3+0x60",
    "vllm:num_requests_waiting{}": "5+0x60",
    "vllm:num_preemptions_total{}": "0+1x60",
    'vllm:request_queue_time_seconds_bucket{le="1"}': "0+9x60",
    'vllm:request_queue_time_seconds_bucket{le="100"}': "0+9x60",
    'vllm:request_queue_time_seconds_bucket{le="+Inf"}': "0+9x60",
    'samebit:replicas{phase="serving",mode="mixed"}': "0+0x60",
    'samebit:replicas{phase="serving",mode="prefill"}': "1+0x60",
    'samebit:replicas{phase="serving",mode="decode"}': "2+0x60",
    'samebit:replicas{phase="joining",mode="prefill"}': "1+0x60",
    'samebit:replica_serving{replica="a"}': "1+0x60",
    'samebit:replica_serving{replica="b"}': "_x50 0+0x10",
    "samebit:replica_losses_total{}": "4+0x50 6+0x9",
    "samebit:crashing_requests_total{}": "1+0x60",
    "samebit:transfer_failures_total{}": "0+0x57 9+0x2",
}
NO_PREFILL = {'samebit:replicas{phase="serving",mode="prefill"}': "0+0x60"}
NEITHER_SIDE = NO_PREFILL | {'samebit:replicas{phase="serving",mode="decode"}': "0+0x60"}
CASES = {
    "": {},
    "NotServing ReplicaNotReady": {"samebit:ready{}": "0+0x60"},
    "ReplicasDiffer": {'samebit:arithmetic_info{dtype="bfloat16",kernels="avx2"}': "1+0x60"},
    "InternalErrors": {'samebit:request_errors_total{cause="internal"}': "0+0x55 1+0x4"},
    "TurningRequestsAway": {'samebit:request_errors_total{cause="overloaded"}': "0+1x60"},
    "QueueIsSlow": {'vllm:request_queue_time_seconds_bucket{le="1"}': "0+1x60"},
    "PoolIsTooSmall": {"vllm:num_preemptions_total{}": "0+60x60"},
    "LeftPaused": {"samebit:paused{}": "1+0x60"},
    "OneReplicaLeft": NEITHER_SIDE | {'samebit:replicas{phase="serving",mode="mixed"}': "1+0x60"},
    "SideIsMissing": NO_PREFILL,
    "ReplicaCannotJoin": {'samebit:replica_serving{replica="b"}': "0+0x60"},
    "ReplicasKeepDying": {"samebit:replica_losses_total{}": "4+0x50 7+0x9"},
    "RequestsKillReplicas": {"samebit:crashing_requests_total{}": "0+0x55 1+0x4"},
    "TransfersFail": {"samebit:transfer_failures_total{}": "0+1x60"},
}


def case(alerts, changes):
    labelled = {
        name.replace("{", '{job="samebit",namespace="n",pod="p",'): v for name, v in (HEALTHY | changes).items()
    }
    firing = [{"labels": f'{{alertname="Samebit{name}"}}', "value": 1} for name in alerts.split()]
    return {
        "interval": "1m",
        "input_series": [{"series": series, "values": values} for series, values in labelled.items()],
        "promql_expr_test": [
            {"expr": 'max by (alertname) (ALERTS{alertstate="firing"})', "eval_time": "1h", "exp_samples": firing}
        ],
    }


def test_promtool_accepts_the_rules_and_each_fires_when_it_should(tmp_path):
    [group] = yaml.safe_load(RULES.read_text())["groups"]
    assert {rule["alert"] for rule in group["rules"]} == {f"Samebit{name}" for name in " ".join(CASES).split()}
    tests = {"rule_files": [str(RULES)], "tests": [case(*one) for one in CASES.items()]}
    (tmp_path / "tests.yaml").write_text(yaml.safe_dump(tests))
    subprocess.run([tool("promtool"), "check", "rules", RULES], check=True)
    subprocess.run([tool("promtool"), "test", "rules", tmp_path / "tests.yaml"], check=True)
