"""The default threads and KV pool stay within cgroup limits, as each kind of host lays them out."""

import pytest

from samebit.scheduler.devices import host

V1 = "4:memory:/docker/1f\n3:cpu,cpuacct:/docker/1f\n2:pids:/\n0::/"
V1_FILES = {"cpu/cpu.cfs_period_us": "100000", "memory/memory.stat": "rss 1\ntotal_rss 200"}
SLURM = {"job/cpu.max": "400000 100000", "job/memory.max": "5000", "job/memory.stat": "anon 1000\nfile 3000"}


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("", {}, (64, 8192)),
        ("0::/", {"cpu.max": "max 100000", "memory.max": "max"}, (64, 8192)),
        ("0::/", {"cpu.max": "150000 100000", "memory.max": "900", "memory.stat": "anon 100"}, (2, 800)),
        ("0::/", {"cpu.max": "50000 100000", "memory.max": "5000", "memory.stat": "anon 1000\nfile 3000"}, (1, 4000)),
        ("0::/job/step", SLURM | {"job/step/cpu.max": "max 100000", "job/step/memory.max": "7000"}, (4, 4000)),
        (V1, V1_FILES | {"cpu/cpu.cfs_quota_us": "300000", "memory/memory.limit_in_bytes": "900"}, (3, 700)),
        (V1, V1_FILES | {"cpu/cpu.cfs_quota_us": "-1", "memory/memory.limit_in_bytes": str(2**63)}, (64, 8192)),
    ],
)
def test_limits(tmp_path, monkeypatch, membership, files, expected):
    for name, text in (files | {"self/cgroup": membership, "meminfo": "MemAvailable: 8 kB"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(host, "_PROC", tmp_path)
    monkeypatch.setattr(host, "_CGROUPS", tmp_path)
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(64))
    assert (host.usable_cores(), host.free_memory()) == expected
