"""The `samebit` command."""

import signal
import sys

from samebit._arguments import Parser
from samebit._bench import command as bench
from samebit._errors import StartupError

__all__: list[str] = []


def _main() -> None:
    parser = Parser(prog="samebit", description="Tools around an LLM server. To start one, use launch_server.")
    commands = parser.add_subparsers(required=True, dest="command")
    bench.add_arguments(commands.add_parser("bench", help="measure and compare servers with OpenAI's completions"))
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a server that it launched ends with it
    try:
        sys.exit(bench.run(parser.parse_args()))
    except StartupError as error:
        sys.exit(f"samebit: error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    _main()
