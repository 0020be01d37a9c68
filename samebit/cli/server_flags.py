"""The flags that a command takes only to hand them to launch_server's parser, which checks their values."""

import argparse
from typing import Any

DECIDING = [
    "--revision",
    "--dtype",
    "--device",
    "--kernels",
    "--load-format",
    "--json-model-override-args --hf-overrides",
]
"""Those that bear on the fingerprint, each with its spellings."""


class _HandOn(argparse.Action):
    def __call__(self, _: object, namespace: argparse.Namespace, value: Any, name: str | None = None) -> None:
        namespace.server_flags = [*namespace.server_flags, name if self.nargs == 0 else f"{name}={value}"]


def add_server_flags(parser: argparse.ArgumentParser, title: str, flags: list[str], switches: list[str]) -> None:
    """They are gathered in `server_flags`, as words of a command line."""
    add = parser.add_argument_group(title).add_argument
    for spellings in flags:
        add(*spellings.split(), action=_HandOn, dest="server_flags", default=[], metavar="VALUE")
    for name in switches:
        add(name, action=_HandOn, dest="server_flags", default=[], nargs=0)
