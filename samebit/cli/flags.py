"""launch_server's flags."""

import argparse
import functools
import os
import re
import sys
import typing
from collections.abc import Sequence

from samebit.base.generation import LogprobsMode, logprobs_mode
from samebit.cli.foreign_flags import add_foreign_flags, log_notes, normalise_argv, refuse_unknown, take_foreign_flags
from samebit.cli.parsing import Parser, number, whole_number
from samebit.config.config_json import BadConfig, parse_object
from samebit.config.keys import Key, Keys
from samebit.config.limits import Limits, flag
from samebit.config.lora_options import OTHER_NAMES, named_paths, target_modules
from samebit.config.settings import DTYPE_ALIASES, ReplicaMode, Role, Settings
from samebit.multihost.address import Address
from samebit.protocol.weight_versions import checked_version

_COUNT: dict[str, typing.Any] = {"type": whole_number(1), "metavar": "N"}
_DAY = 86400
_SHORTEST_SECRET = 16
# The names that vLLM and SGLang give to the same formats.
_PARSER_ALIASES = {
    "tool_call_parser": {
        "hermes": ["qwen", "qwen25"],
        "llama3": ["llama3_json"],
        "deepseekv3": ["deepseek_v3"],
        "deepseekv31": ["deepseek_v31"],
        "qwen3_coder": ["qwen3_xml"],
        "glm45": ["glm"],
        "harmony": ["openai", "gpt-oss"],
    },
    "reasoning_parser": {
        "think": ["qwen3", "qwen3-thinking", "deepseek_r1", "deepseek-r1", "glm45", "glm47", "olmo3"],
        "harmony": ["openai_gptoss", "gpt-oss"],
    },
}


def parse_flags(argv: Sequence[str] | None) -> tuple[Settings, Keys]:
    parser = Parser(prog="launch_server", description="Serve a language model over HTTP.")
    for add_group in _model, _adapters, _hardware, _batching, _dialects, _service, _roles, _limits, add_foreign_flags:
        add_group(parser)
    defaults = Settings(model_path="")
    parser.set_defaults(**{name: getattr(defaults, name) for name in defaults.__struct_fields__})
    parser.set_defaults(lora_paths=[], lora_target_modules=[])  # words, until all are there
    parsed, unknown = parser.parse_known_args(normalise_argv(sys.argv[1:] if argv is None else argv))
    if unknown:
        refuse_unknown(parser, unknown)
    values = vars(parsed)
    notes = take_foreign_flags(parser, values)
    api, admin, ring = (_secret(parser, name, values.pop(name)) for name in ("api_key", "admin_api_key", "ring_secret"))
    settings = Settings(**values | _lora_settings(parser, values))
    _check_role(parser, settings, ring)
    if notes:
        log_notes(notes, settings)
    return settings, Keys(Key(api) if api else None, Key(admin) if admin else None, ring)


def _secret(parser: Parser, name: str, given: str | None) -> str | None:
    variable = f"SAMEBIT_{name.upper()}"
    inherited = os.environ.pop(variable, None)  # the children have no use for it
    text = inherited if given is None else given
    if text is not None and not text.strip():  # most likely a secret that is missing; no server should open on that
        parser.error(f"{variable if given is None else flag(name)} is empty")
    return text


def _lora_settings(parser: Parser, values: dict[str, typing.Any]) -> dict[str, typing.Any]:
    try:
        paths = named_paths(values["lora_paths"])
    except ValueError as error:
        parser.error(f"argument --lora-paths/--lora-modules: {error}")
    modules = target_modules(values["lora_target_modules"])
    return {"enable_lora": values["enable_lora"] or bool(paths), "lora_paths": paths, "lora_target_modules": modules}


def _check_role(parser: Parser, settings: Settings, secret: str | None) -> None:
    addresses = [Address.parse(text) for text in (settings.ring_listen, settings.ring_next) if text]
    if settings.disaggregation_mode != "mixed" and settings.role not in ("replica", "tokenizer-manager"):
        parser.error("--disaggregation-mode needs --role replica")
    if settings.disaggregation_mode != "mixed" and settings.disable_radix_cache:
        parser.error("--disaggregation-mode needs the prefix cache, through which its pages travel")
    if settings.dp_size > 1 and settings.role != "all":
        parser.error("--dp-size is for one host; with roles, start each replica with --role replica")
    if settings.role == "all":
        if addresses:
            parser.error("--ring-listen and --ring-next need a --role")
    elif settings.role == "tokenizer-manager" and not settings.ring_listen:
        parser.error("--role tokenizer-manager needs --ring-listen, and --ring-next unless replicas join it")
    elif settings.role != "tokenizer-manager" and len(addresses) < 2:
        parser.error(f"--role {settings.role} needs --ring-listen and --ring-next")
    elif secret is None:
        if not all(address.on_loopback for address in addresses):
            parser.error("off loopback, the roles need a shared secret; set SAMEBIT_RING_SECRET")
    elif len(secret.strip()) < _SHORTEST_SECRET:
        parser.error(f"the ring's secret needs {_SHORTEST_SECRET} characters or more; try `openssl rand -hex 32`")


def _model(parser: Parser) -> None:
    add = parser.add_argument_group("the model").add_argument
    add("--model-path", "--model", required=True, metavar="NAME_OR_FOLDER", help="a Hugging Face model or a folder")
    add("--revision", metavar="NAME", help="a branch, tag or commit on the Hub (default: main)")
    add("--tokenizer-path", "--tokenizer", metavar="NAME_OR_FOLDER", help="with the chat template (default: the model)")
    overrides: dict[str, typing.Any] = {"dest": "json_model_override_args", "action": _Override, "metavar": "JSON"}
    add(
        "--json-model-override-args",
        "--hf-overrides",
        **overrides,
        type=_object,
        help="keys that replace config.json's",
    )
    for key, parse in ("rope_scaling", _object), ("rope_theta", number(1, 1e38)):
        add(flag(key), **overrides, type=parse, const=key, help=argparse.SUPPRESS)
    add("--served-model-name", metavar="NAME", help="the model's name in the API (default: the model path)")
    add("--weight-version", type=_version, metavar="NAME", help="of these weights, in responses (default: %(default)s)")
    add("--load-format", choices=["auto", "safetensors", "dummy"], help="dummy: random weights, none downloaded")
    context = "most tokens in prompt plus output (default: the model's)"
    add("--context-length", "--max-model-len", type=_context_length, metavar="N", help=context)
    add("--trust-remote-code", action="store_true", help="run the model's own tokenizer code, if it has any")


def _adapters(parser: Parser) -> None:
    group = parser.add_argument_group("LoRA adapters")

    def add(name: str, meaning: str, **options: typing.Any) -> None:
        group.add_argument(*map(flag, [name, *OTHER_NAMES.get(name, [])]), help=meaning, **options)

    size: dict[str, typing.Any] = {"type": whole_number(1, 1024), "metavar": "N"}
    words: dict[str, typing.Any] = {"action": "extend", "nargs": "+"}
    add("enable_lora", "adapters may be loaded while serving", nargs="?", const=True, type=_truth, metavar="true")
    add("lora_paths", "adapters to load at the start; implies --enable-lora", **words, metavar="NAME=PATH")
    add("lora_target_modules", "those that adapters may change (default: all)", **words, metavar="MODULE")
    add("max_lora_rank", "the highest rank of an adapter (default: 256, and 16 on a GPU)", **size)
    add("max_loras", "most adapters in one step (default: %(default)s)", **size)
    add("max_cpu_loras", "most adapters that are loaded (default: %(default)s)", **_COUNT)
    add("load_lora_inplace", "a load replaces the adapter of that name, as prime-rl expects", action="store_true")


def _hardware(parser: Parser) -> None:
    add = parser.add_argument_group("hardware").add_argument
    add("--device", choices=["auto", "cpu", "cuda"], help="auto: the GPU, if there is one")
    add("--dtype", type=_dtype, choices=["auto", "bfloat16", "float16", "float32"], help="auto: the checkpoint's")
    add(
        "--kernels",
        metavar="{auto,triton,avx512-bf16,avx512,avx2,neon-bf16,neon,portable}",
        help="auto: the fastest for the device",
    )
    add("--threads", type=whole_number(1, 1024), metavar="N", help="of each rank (default: its share of the cores)")
    ranks = "GPUs or CPU processes that share the model, with the same bits (default: %(default)s)"
    add("--tp-size", "--tensor-parallel-size", "--tp", type=whole_number(1, 64), metavar="N", help=ranks)
    replicas = "copies of the model on this host, behind one endpoint (default: %(default)s)"
    add("--dp-size", "--data-parallel-size", "--dp", type=whole_number(1, 256), metavar="N", help=replicas)
    add("--max-total-tokens", **_COUNT, help="tokens in the KV pool (default: by the memory)")
    add("--max-mamba-cache-size", **_COUNT, help="states in a recurrent model's pool (default: by the memory)")
    share = "of a GPU's memory, for the weights and the KV pool (default: %(default)s)"
    add("--mem-fraction-static", "--gpu-memory-utilization", type=number(0.01, 1), metavar="SHARE", help=share)
    saver = "only shown in /server_info, where slime looks for it; memory can always be released"
    add("--enable-memory-saver", nargs="?", const=True, type=_truth, metavar="true", help=saver)


def _batching(parser: Parser) -> None:
    add = parser.add_argument_group("batching; none of these changes the output").add_argument
    add("--max-running-requests", "--max-num-seqs", **_COUNT, help="most choices in one step (default: %(default)s)")
    chunk = "most prompt tokens in one step; -1 for no limit (default: 512, and 4096 on a GPU)"
    add("--chunked-prefill-size", "--max-num-batched-tokens", type=_chunk_size, metavar="N", help=chunk)
    add("--disable-radix-cache", "--no-enable-prefix-caching", action="store_true", help="requests share no pages")
    add("--disable-speculation", action="store_true", help="never guess ahead from repeats")
    add("--disable-cuda-graph", "--enforce-eager", action="store_true", help="launch each GPU kernel by itself")
    add("--disable-overlap-schedule", action="store_true", help="wait for the GPU before planning the next step")


def _dialects(parser: Parser) -> None:
    add = parser.add_argument_group("requests and replies").add_argument
    source = "model: take them from generation_config.json"
    add("--sampling-defaults", "--generation-config", type=_defaults_source, choices=["openai", "model"], help=source)
    add("--chat-template", metavar="FILE_OR_JINJA", help="replaces the model's chat template")
    for name in _PARSER_ALIASES:
        choices = typing.get_args(Settings.__annotations__[name])
        add(
            flag(name),
            type=functools.partial(_parser_name, name),
            choices=choices,
            help="auto: whatever the chat template writes",
        )
    thought = "whether stop strings end a thought, unless a request says (default: they do)"
    add("--stop-in-reasoning", action=argparse.BooleanOptionalAction, help=thought)
    add("--incremental-streaming-output", action="store_true", help="/generate streams only what is new in each event")
    mode = "for requests that set none; also raw_logprobs or processed_logprobs (default: raw; tempered on /generate)"
    add("--logprobs-mode", type=_logprobs_mode, choices=typing.get_args(LogprobsMode), help=mode)
    add("--return-sampling-mask", action="store_true", help="replies have the ids that each token was drawn from")
    add("--enable-return-routed-experts", action="store_true", help="replies have the experts that each token went to")


def _service(parser: Parser) -> None:
    add = parser.add_argument_group("the service").add_argument
    add("--host", help="the address to listen on (default: %(default)s)")
    add("--port", type=whole_number(0, 65535), help="0 picks a free one (default: %(default)s)")
    add("--api-key", metavar="KEY", help="for all routes but health and metrics; or set SAMEBIT_API_KEY")
    add("--admin-api-key", metavar="KEY", help="for the routes that change the server; or set SAMEBIT_ADMIN_API_KEY")
    add("--log-level", type=str.lower, choices=["info", "warning", "error"], help="info: with a line for each request")
    add("--log-format", choices=["text", "json"], help="of standard error (default: %(default)s)")
    for name, parse, metavar, meaning in [
        ("--max-queued-requests", whole_number(0), "N", "open requests beyond --max-running-requests, before a 429"),
        ("--max-queued-bytes", whole_number(1, 2**63 - 1), "N", "the size of all open requests, before a 429"),
        ("--client-timeout", number(0.1, _DAY), "SECONDS", "for a client that stops sending or reading"),
        ("--drain-timeout", number(0, _DAY), "SECONDS", "for open requests to finish after SIGTERM"),
        ("--weight-update-timeout", number(0.1, _DAY), "SECONDS", "to join a trainer's group, or to get one bucket"),
        ("--watchdog-timeout", number(1, _DAY), "SECONDS", "for a process that makes no progress"),
    ]:
        add(name, type=parse, metavar=metavar, help=f"{meaning} (default: %(default)s)")


def _roles(parser: Parser) -> None:
    add = parser.add_argument_group("roles on separate hosts").add_argument
    ring = "a fleet's tokenizer-manager or replica, or one of the ring tokenizer-manager -> scheduler -> detokenizer"
    add(
        "--role",
        type=lambda text: text.replace("_", "-"),
        choices=["all", "replica", *typing.get_args(Role)],
        help=ring,
    )
    add(
        "--ring-listen",
        type=_address,
        metavar="HOST:PORT",
        help="where the role before this one connects, or the replicas do",
    )
    add(
        "--ring-next",
        type=_address,
        metavar="HOST:PORT",
        help="where the role after this one listens, or a replica's manager",
    )
    add("--ring-secret", metavar="SECRET", help="the same for all; or set SAMEBIT_RING_SECRET")
    modes = "a replica's part, where prefill and decode are apart (default: both)"
    add("--disaggregation-mode", type=_replica_mode, choices=typing.get_args(ReplicaMode), help=modes)
    silence = "for a role that has gone silent (default: %(default)s)"
    add("--peer-timeout", type=number(1, 3600), metavar="SECONDS", help=silence)


def _limits(parser: Parser) -> None:
    add = parser.add_argument_group("the most in one request").add_argument
    for name, annotation in Limits.__annotations__.items():
        _, meta = typing.get_args(annotation)
        add(
            flag(name),
            type=whole_number(meta.ge, meta.le),
            metavar="N",
            help=f"{meta.description} (default: %(default)s)",
        )


def _chunk_size(text: str) -> int:
    return 2**31 - 1 if text == "-1" else _tokens(text)


def _context_length(text: str) -> int | None:
    return None if text in ("-1", "auto") else _tokens(text)


def _tokens(text: str) -> int:
    """As in vLLM, 32k is 32,000 and 32K is 32,768."""
    if short := re.fullmatch(r"(\d{1,9})([kKmM])", text):
        text = str(int(short[1]) * {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}[short[2]])
    return whole_number(1)(text)


def _truth(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise argparse.ArgumentTypeError(f"expected true, false or nothing, not {text!r}")
    return text.lower() == "true"


def _replica_mode(text: str) -> str:
    return "mixed" if text == "null" else text  # SGLang's word


def _defaults_source(text: str) -> str:
    return {"vllm": "openai", "auto": "model"}.get(text, text)


def _logprobs_mode(text: str) -> str:
    if text in ("raw_logits", "processed_logits"):
        raise argparse.ArgumentTypeError(f"{text} is not supported: samebit returns logprobs, and never logits")
    return logprobs_mode(text)


def _object(text: str) -> dict[str, typing.Any]:
    try:
        return parse_object(text)
    except BadConfig as error:
        raise argparse.ArgumentTypeError(f"{text[:200]!r} {error}") from None


class _Override(argparse.Action):
    """Adds to the overrides of config.json: all keys of an object, or the one key that is its `const`."""

    def __call__(self, _: object, namespace: argparse.Namespace, values: typing.Any, name: str | None = None) -> None:
        setattr(namespace, self.dest, getattr(namespace, self.dest) | ({self.const: values} if self.const else values))


def _version(text: str) -> str:
    try:
        return checked_version(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(error) from None


def _address(text: str) -> str:
    try:
        return str(Address.parse(text))
    except ValueError as error:
        raise argparse.ArgumentTypeError(error) from None


def _dtype(text: str) -> str:
    return DTYPE_ALIASES.get(text, text)


def _parser_name(setting: str, text: str) -> str:
    return next((own for own, aliases in _PARSER_ALIASES[setting].items() if text in aliases), text)
