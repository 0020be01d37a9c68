"""The `launch_server` command."""

import argparse
import contextlib
import logging
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from samebit._arguments import Parser, whole_number
from samebit._errors import StartupError
from samebit._settings import DTYPE_ALIASES, Settings

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> NoReturn:
    """Serves until Ctrl-C or SIGTERM, then ends the process. If the server fails, one line says why."""
    # Until the event loop takes the signals there is nothing to clean up, and a download may be deep in native code.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    settings = _parse(argv)
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("samebit: %(message)s"))
    logging.getLogger("samebit").addHandler(handler)
    logging.getLogger("samebit").setLevel(logging.INFO)
    from samebit.frontend._server import serve  # here, so that --help and a bad flag answer at once

    status = 0
    try:
        serve(settings)
    except StartupError as error:
        print(f"samebit: error: {error}", file=sys.stderr, flush=True)
        status = 1
    os._exit(status)  # the children are gone; a normal exit would wait for a thread that still loads the tokenizer


def _chunk_size(text: str) -> int:
    return 2**31 - 1 if text == "-1" else whole_number(1)(text)


def _fraction(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) <= 1:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected a number above 0 and at most 1, not {text!r}")


def _dtype(text: str) -> str:
    return DTYPE_ALIASES.get(text, text)


def _parser_name(text: str) -> str:
    """Also takes the names that vLLM and SGLang give to the same formats."""
    aliases = {"qwen": "hermes", "qwen25": "hermes", "llama3_json": "llama3"}
    return (aliases | dict.fromkeys(["qwen3", "deepseek_r1", "deepseek-r1"], "think")).get(text, text)


def _parse(argv: Sequence[str] | None) -> Settings:
    parser = Parser(prog="launch_server", description="Serve a language model over HTTP.")
    add, count = parser.add_argument, whole_number(1)
    add("--model-path", "--model", required=True, metavar="NAME_OR_FOLDER", help="a Hugging Face model or a folder")
    add("--served-model-name", metavar="NAME", help="the model's name in the API (default: the model path)")
    add("--host", help="the address to listen on (default: %(default)s)")
    add("--port", type=whole_number(0, 65535), help="0 picks a free one (default: %(default)s)")
    add("--device", choices=["auto", "cpu", "cuda"], help="auto: the GPU, if there is one")
    add("--dtype", type=_dtype, choices=["auto", "bfloat16", "float16", "float32"], help="auto: the checkpoint's")
    add("--load-format", choices=["auto", "safetensors", "dummy"], help="dummy: random weights, none downloaded")
    add("--kernels", metavar="{auto,triton,avx512-bf16,avx512,avx2,portable}", help="auto: the fastest for the device")
    add("--threads", type=whole_number(1, 1024), metavar="N", help="CPU threads (default: the usable cores)")
    add("--context-length", type=count, metavar="N", help="most tokens in prompt plus output (default: the model's)")
    add("--max-total-tokens", type=count, metavar="N", help="tokens in the KV pool (default: by the memory)")
    add(
        "--mem-fraction-static",
        type=_fraction,
        metavar="SHARE",
        help="of a GPU's memory, for the weights and the KV pool (default: %(default)s)",
    )
    add("--max-running-requests", type=count, metavar="N", help="most choices in one step (default: %(default)s)")
    add(
        "--chunked-prefill-size",
        type=_chunk_size,
        metavar="N",
        help="most prompt tokens in one step; -1 for no limit (default: 512, and 4096 on a GPU)",
    )
    add("--disable-radix-cache", action="store_true", help="reuse nothing between requests")
    add("--disable-speculation", action="store_true", help="never guess ahead from repeats; the output is the same")
    add("--disable-cuda-graph", action="store_true", help="launch each GPU kernel by itself; the output is the same")
    add("--disable-overlap-schedule", action="store_true", help="wait for the GPU each step; the output is the same")
    add("--sampling-defaults", choices=["openai", "model"], help="model: take them from generation_config.json")
    add("--max-logprobs", type=whole_number(0, 4096), metavar="N", help="most alternatives (default: %(default)s)")
    add("--chat-template", metavar="FILE_OR_JINJA", help="replaces the model's chat template")
    for flag, choices in (("--tool-call-parser", ["hermes", "llama3"]), ("--reasoning-parser", ["think"])):
        add(flag, type=_parser_name, choices=["auto", *choices, "none"], help="auto: whatever the chat template writes")
    add("--incremental-streaming-output", action="store_true", help="/generate streams only what is new in each event")
    defaults = Settings(model_path="")
    parser.set_defaults(**{name: getattr(defaults, name) for name in defaults.__struct_fields__})
    return Settings(**vars(parser.parse_args(argv)))


if __name__ == "__main__":
    main()
