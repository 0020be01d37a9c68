"""What the fork server imports once. A server's first process spends most of its start on this."""

import os
import sys

from samebit import launch_server
from samebit.cli.serve import _keep_torch_out

_keep_torch_out()

from transformers import AutoTokenizer  # noqa: E402, F401


def serve(arguments, cwd, env, stdout, log):
    os.setsid()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env, TRANSFORMERS_NO_ADVISORY_WARNINGS="1")
    sys.modules["tempfile"].tempdir = None  # or TMPDIR would not be read again
    os.dup2(stdout.fileno(), 1)
    os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), 2)
    stdout.close()
    launch_server.main(arguments)
