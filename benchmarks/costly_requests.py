"""Legal requests that cost far more than their size suggests. The soak test sends them too."""

import json
from typing import Any

_CHAIN = "start: r0\n" + "".join(f"r{i}: r{i + 1} A?\n" for i in range(21000)) + 'r21000: "b"\nA: "a"'
GRAMMARS: dict[str, dict[str, Any]] = {
    "optional letters": {"regex": "[a-z]?" * 80000 + "!"},
    "ambiguous": {"ebnf": "start: s\ns: s s | s s s | /[a-z ]/", "n": 64, "max_tokens": 16, "min_tokens": 16},
    "chain of rules": {"ebnf": _CHAIN},
    "many states": {"regex": "[a-z ]*a[a-z ]{200}", "n": 4, "max_tokens": 100, "min_tokens": 100},
}


def costly_requests(stream_tokens: int) -> dict[str, tuple[str, bytes]]:
    """By name, a route and a body."""

    def completion(**fields: Any) -> tuple[str, bytes]:
        body = {"prompt": "The tide", "seed": 1} | fields
        return "/v1/completions", json.dumps(body, ensure_ascii=False, separators=(",", ":")).encode()

    chinese = "".join(chr(0x4E00 + i * 7 % 20000) for i in range(20000)) * 200
    sampling = {"max_new_tokens": stream_tokens, "ignore_eos": True, "sampling_seed": 1}
    cumulative = {"text": "The tide", "sampling_params": sampling, "return_logprob": True, "stream": True}
    return {
        **{f"grammar: {name}": completion(**fields) for name, fields in GRAMMARS.items()},
        "4M CJK characters": completion(prompt=chinese),
        "4M CJK characters to /tokenize": ("/tokenize", json.dumps({"prompt": chinese}, ensure_ascii=False).encode()),
        "15 MB of lists": completion(prompt=[[1]] * 3_750_000),
        "15 MB of strings": completion(prompt=["ab"] * 3_000_000),
        "15 MB of ids": completion(prompt=[1] * 7_500_000),
        "1,024 bad words": completion(bad_words=bad_words(), max_tokens=100, ignore_eos=True),
        "cumulative stream": ("/generate", json.dumps(cumulative).encode()),
    }


def bad_words() -> list[str]:
    return [f"{chr(97 + i % 26)}{chr(97 + i // 26 % 26)}w{i}" for i in range(1024)]
