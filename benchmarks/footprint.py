"""Any server's time from launch to a healthy /health, and its memory (PSS) after the workloads."""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import time
import urllib.request

from processes import megabytes


def is_healthy(url: str) -> bool:
    with contextlib.suppress(OSError), urllib.request.urlopen(f"{url}/health"):
        return True
    return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--start-only", action="store_true")
    parser.add_argument("url")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="starts the server at that URL")
    arguments = parser.parse_args()
    if is_healthy(arguments.url):
        sys.exit("a server is running there already")
    start = time.perf_counter()
    quiet = subprocess.DEVNULL
    with subprocess.Popen(arguments.command, stdout=quiet, stderr=quiet, start_new_session=True) as server:
        try:
            while not is_healthy(arguments.url):
                if server.poll() is not None:
                    sys.exit("the server ended; run its command by itself to see why")
                time.sleep(0.05)
            print(f"healthy after {time.perf_counter() - start:.1f} s", flush=True)
            if not arguments.start_only:
                bench = subprocess.run([sys.executable, "-P", "-m", "samebit", "bench", arguments.url, "--runs", "1"])
                failures = ", although not every workload ran to its end" if bench.returncode else ""
                print(f"{megabytes(server.pid, 'smaps_rollup', 'Pss'):.0f} MB{failures}")
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGTERM)


if __name__ == "__main__":
    main()
