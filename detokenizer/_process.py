"""The detokenizer's process."""

from pathlib import Path

from samebit._child import join_parent
from samebit._messages import ToDetokenizer
from samebit._ring import Link
from samebit.detokenizer._core import Detokenizer


def main() -> None:
    link: Link[ToDetokenizer] = Link(Path(join_parent().socket_folder), "detokenizer")
    detokenizer = Detokenizer()
    while True:
        link.send(detokenizer.step(link.receive(timeout=None)))


if __name__ == "__main__":
    main()
