"""Tests and measures samebit on a GPU, with no network. Run it with a Python that has a CUDA build of torch.

It installs into a folder of the bundle, and leaves that Python's own packages as they are.
"""

import argparse
import contextlib
import os
import signal
import site
import subprocess
import sys
import sysconfig
import time
import venv
from pathlib import Path

BUNDLE = Path(__file__).resolve().parent
# Every file with tests for a GPU. `make test-gpu` runs the same.
TESTS = {
    "smoke": ["gpu/test_triton_smoke.py"],
    "kernels": [
        "gpu/test_triton_kernels.py", "gpu/test_triton_experts.py", "gpu/test_triton_rows.py",
        "gpu/test_triton_latent_attention.py", "gpu/test_triton_delta_net.py", "gpu/test_triton_adapters.py",
        "gpu/test_triton_contents.py", "kernels/test_sampling.py",
    ],
    "exactness": ["e2e/test_exactness.py"],
    "models": ["gpu/test_triton_models.py", "models/test_families.py", "scheduler/test_real_routes.py"],
    "trainer": [
        "training/test_equality.py", "gpu/test_triton_updates.py", "scheduler/updates/test_reloading.py",
        "scheduler/test_parallel.py", "training/test_lora.py",
    ],
    "memory": ["gpu/test_triton_memory.py"],
}  # fmt: skip
BENCHMARKS = {"benchmark": "gpu_speed.py", "profile": "gpu_profile.py", "tiles": "gpu_tiles.py"}
STAGES = [*TESTS, *BENCHMARKS]  # in order of value, for a machine that may be taken away
ALONE = "smoke", "memory"  # a pool of the default size leaves no room for another worker
MOST_WORKERS = 8  # each holds a model or two on the card
EXACTNESS_BYTES = 18 * 10**9  # a worker there has two servers, each with 6 GB of weights and pages, and a step


def install(folder):
    """Makes an environment that sees this Python's packages behind its own, and returns its Python."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    visible = site.getsitepackages() + ([site.getusersitepackages()] if site.ENABLE_USER_SITE else [])
    (packages / "host.pth").write_text("\n".join(visible))
    python, wheels = folder / "bin/python", BUNDLE / "wheels"
    pip = [python, next(wheels.glob("pip-*.whl")) / "pip", "--isolated", "install", "--quiet", "--no-index"]
    pip.append("--no-compile")  # most of transformers is never imported
    subprocess.run([*pip, "--find-links", wheels, "--requirement", BUNDLE / "requirements.txt"], check=True)
    subprocess.run([*pip, "--no-deps", "--ignore-installed", *wheels.glob("last/*.whl")], check=True)
    return python


def files_of(*stages):
    return [f"tests/{name}" for stage in stages for name in TESTS[stage]]


def free_on_card():
    """In a process of its own, whose CUDA context then goes. Without a card it is 0, and the stage says why."""
    asked = [sys.executable, "-c", "import torch; print(torch.cuda.mem_get_info()[0])"]
    return int(subprocess.run(asked, capture_output=True, text=True).stdout or 0)


def arguments_of(stage, options):
    if stage in BENCHMARKS:
        return [f"benchmarks/{BENCHMARKS[stage]}"]
    chosen = ["-k", "triton or interpreter"] if options.interpreter else ["--gpu"]
    workers = 0 if stage in ALONE else options.workers
    if stage == "exactness" and not options.interpreter:
        workers = min(workers, free_on_card() // EXACTNESS_BYTES)
    return ["-m", "pytest", "--verbose", "--durations=10", f"--numprocesses={workers}", *chosen, *files_of(stage)]


def run(command, report, seconds):
    """Returns how it ended."""
    options = {"cwd": BUNDLE, "stderr": subprocess.STDOUT, "process_group": 0}
    with report.open("w") as output, subprocess.Popen(command, stdout=output, **options) as process:
        try:
            return "FAILED" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            return "TIMED OUT"
        finally:
            stop(process)


def stop(process):
    """An interrupt first, on which pytest reports what has failed so far and ends the servers that it started."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(15)
        os.killpg(process.pid, signal.SIGKILL)


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stage", choices=STAGES, action="append", help="default: all")
    parser.add_argument("--reports", type=Path, default=BUNDLE / "reports", help="a folder for each stage's output")
    parser.add_argument("--seconds", type=float, default=460, help="the limit for a stage (default: %(default)s)")
    workers = min(MOST_WORKERS, len(os.sched_getaffinity(0)) // 2)
    parser.add_argument("--workers", type=int, default=workers, help="tests that run at once (default: %(default)s)")
    parser.add_argument("--interpreter", action="store_true", help="rehearse without a GPU, on tiny models")
    parser.add_argument("--list", action="store_true", help="print the files of tests, and run nothing")
    return parser.parse_args()


def main():
    options = parse_options()
    if options.list:
        print(*files_of(*TESTS))
        return
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it, and so would the stages
    os.environ.update(PYTHONUNBUFFERED="1", HF_HUB_OFFLINE="1", TRITON_INTERPRET=str(int(options.interpreter)))
    try:
        python = install(BUNDLE / "environment")
    except subprocess.CalledProcessError:
        sys.exit("The wheels did not install. Was the bundle made for this version of Python?")
    options.reports.mkdir(parents=True, exist_ok=True)
    endings = []
    with (options.reports / "summary.txt").open("w") as summary:
        for stage in options.stage or STAGES:
            start, report = time.monotonic(), options.reports / f"{stage}.txt"
            endings.append(run([python, *arguments_of(stage, options)], report, options.seconds))
            for file in sys.stdout, summary:
                print(f"{stage:<11}{endings[-1]:<10}{time.monotonic() - start:5.0f} s  {report}", file=file, flush=True)
    sys.exit(0 if set(endings) == {"passed"} else 1)


if __name__ == "__main__":
    main()
