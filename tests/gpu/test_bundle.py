"""The GPU bundle, rehearsed under Triton's interpreter: beside nothing but torch, Triton and NumPy, with no network.

This is also where the Triton kernels are run on the oldest Triton that is supported.
"""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib.metadata import distribution
from pathlib import Path

import pytest
from bundle import run
from packaging.requirements import Requirement

OFFLINE = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def top_level_paths(name):
    """Of an installed distribution, and of all that it requires but Triton."""
    installed = distribution(name)
    paths = {Path(installed.locate_file(file.parts[0])) for file in installed.files}
    for needed in map(Requirement, installed.requires or []):
        if needed.name != "triton" and (not needed.marker or needed.marker.evaluate({"extra": ""})):
            paths |= top_level_paths(needed.name)
    return {path for path in paths if path.name not in ("..", "__pycache__")}


def bare_python(folder):
    """Links to this environment's torch and NumPy, which would take a minute to install."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    for path in top_level_paths("torch") | top_level_paths("numpy"):
        (packages / path.name).symlink_to(path)
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python", "install", "--quiet", "--no-compile"]
    subprocess.run([*pip, "--no-deps", "triton==3.6.*"], check=True)
    return folder / "bin/python"


def test_the_stages_have_every_file_with_tests_for_a_gpu():
    checkout = Path(__file__).parents[2]
    files = [file for file in checkout.glob("tests/**/test_*.py") if re.search(r"mark\.(triton|gpu)", file.read_text())]
    assert sorted(str(file.relative_to(checkout)) for file in files) == sorted(run.files_of(*run.TESTS))


@pytest.mark.slow
@pytest.mark.timeout(3000)
def test_every_stage_passes(tmp_path, monkeypatch):
    monkeypatch.setenv("SKBUILD_CMAKE_DEFINE", "SAMEBIT_PORTABLE_ONLY=ON")  # the others would add 1 MB, and minutes
    subprocess.run([sys.executable, Path(run.__file__).with_name("build.py"), tmp_path], check=True)
    archive = tmp_path / "samebit-gpu.tar.gz"
    assert archive.stat().st_size < 60e6
    shutil.unpack_archive(archive, tmp_path, filter="data")
    python = bare_python(tmp_path / "host")

    rehearsal = [python, tmp_path / "samebit-gpu/run.py", "--interpreter", "--workers", "0", "--seconds", "1200"]
    status = subprocess.run([*OFFLINE, *rehearsal, "--reports", tmp_path / "reports"]).returncode
    reports = {path.stem: path.read_text() for path in (tmp_path / "reports").iterdir()}
    print(reports["summary"])
    failed = [stage for stage in run.STAGES if not re.search(f"^{stage} +passed", reports["summary"], re.MULTILINE)]
    assert (status, failed) == (0, []), "".join(reports[stage][-5000:] for stage in failed)
    for line in "matmul down", "low rank ", "attention, ", "latent ", "delta-net, ", "sampling top-p", "tokens/s; ":
        assert line in reports["benchmark"]
    assert "µs of kernels" in reports["profile"]
    assert "tile 16 x 128" in reports["tiles"] and "the serving tile's speed" in reports["tiles"]


@pytest.mark.slow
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
