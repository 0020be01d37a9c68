"""The GPU bundle, rehearsed under Triton's interpreter: beside nothing but torch, Triton and NumPy, with no network.

This is also where the Triton kernels are run on the oldest Triton that is supported.
"""

import os
import re
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
from bundle import run

pytestmark = pytest.mark.slow
OFFLINE = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


@pytest.mark.timeout(3000)
def test_every_stage_passes(tmp_path, monkeypatch):
    monkeypatch.setenv("SKBUILD_CMAKE_DEFINE", "SAMEBIT_PORTABLE_ONLY=ON")  # the others would add 1 MB, and minutes
    subprocess.run([sys.executable, Path(run.__file__).with_name("build.py"), tmp_path], check=True)
    archive = tmp_path / "samebit-gpu.tar.gz"
    assert archive.stat().st_size < 60e6
    shutil.unpack_archive(archive, tmp_path, filter="data")
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "host"], check=True)
    python, torch = tmp_path / "host/bin/python", f"torch=={version('torch').partition('+')[0]}"
    subprocess.run(
        [python, "-m", "pip", "install", "--quiet", "--no-compile", torch, "triton==3.6.*", "numpy"], check=True
    )

    rehearsal = [python, tmp_path / "samebit-gpu/run.py", "--interpreter", "--workers", "0", "--seconds", "1200"]
    status = subprocess.run([*OFFLINE, *rehearsal, "--reports", tmp_path / "reports"]).returncode
    reports = {path.stem: path.read_text() for path in (tmp_path / "reports").iterdir()}
    failed = [stage for stage in run.STAGES if not re.search(f"^{stage} +passed", reports["summary"], re.MULTILINE)]
    assert (status, failed) == (0, []), "".join(reports[stage][-5000:] for stage in failed)
    for line in "matmul down", "attention, ", "sampling top-p", "tokens/s; ":
        assert line in reports["benchmark"]
    assert "µs of kernels" in reports["profile"]


def test_a_stage_that_fails_or_hangs_does_not_stop_the_rest(tmp_path, monkeypatch):
    programs = {"smoke": "print('broken'); exit(3)", "kernels": "import signal; signal.pause()", "profile": "print(1)"}
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(run, "install", lambda _: sys.executable)
    monkeypatch.setattr(run, "arguments_of", lambda stage, _: ["-c", programs[stage]])
    stages = [f"--stage={stage}" for stage in programs]
    monkeypatch.setattr(sys, "argv", ["run", f"--reports={tmp_path}", "--seconds=5", *stages])
    with pytest.raises(SystemExit, match="1"):
        run.main()
    assert re.findall(r"FAILED|TIMED OUT|passed", (tmp_path / "summary.txt").read_text()) == [
        "FAILED",
        "TIMED OUT",
        "passed",
    ]
    assert (tmp_path / "smoke.txt").read_text() == "broken\n"
