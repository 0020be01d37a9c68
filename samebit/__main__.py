"""The `samebit` command."""

import signal
import sys

from samebit.base.errors import FatalError
from samebit.cli import fingerprint
from samebit.cli.bench import command as bench
from samebit.cli.parsing import Parser
from samebit.cli.verify import command as verify

__all__: list[str] = []


def _main() -> None:
    parser = Parser(prog="samebit", description="Tools around an LLM server. To start one, use launch_server.")
    commands = parser.add_subparsers(required=True, dest="command")
    for name, command, purpose in [
        ("bench", bench, "measure and compare servers with OpenAI's completions"),
        ("fingerprint", fingerprint, "print the fingerprint of a model, without serving it"),
        ("verify", verify, "rescore saved rollouts, and report where their logprobs differ"),
    ]:
        command.add_arguments(own := commands.add_parser(name, help=purpose))
        own.set_defaults(run=command.run, failure=command.FAILURE)
    arguments = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a server that it launched ends with it
    try:
        sys.exit(arguments.run(arguments))
    except FatalError as error:
        parser.exit(arguments.failure, f"samebit: error: {error}\n")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    _main()
