"""Makes a request ready to run, or refuses it, so that the scheduler never gets one that it cannot run."""

import contextlib
import sys
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from samebit.base.errors import InvalidRequest
from samebit.base.generation import GenerationParams
from samebit.config.model_config import ModelConfig
from samebit.config.settings import Settings
from samebit.protocol.grammar import Grammar, param_of
from samebit.protocol.messages import AdapterInfo, Generate, RouteFormat
from samebit.tokenizer_manager.entries import RESPONSE_ENTRIES, known_entries
from samebit.tokenizer_manager.long_text import TooManyTokens
from samebit.tokenizer_manager.masks import with_masks
from samebit.tokenizer_manager.request import Request, check_token_ids, checked_params
from samebit.tokenizer_manager.resumption import check_output, one_for_each
from samebit.tokenizer_manager.route_log import RouteLog
from samebit.tokenizer_manager.seeds import choice_seeds
from samebit.tokenizer_manager.stream import Choice
from samebit.tokenizer_manager.tokenizer import Prompt, Tokenizer
from samebit.tokenizer_manager.truncation import truncated
from samebit.tokenizer_manager.turn_end import eos_tokens

_QUICK_SIZE = 4096  # characters or ids; less than this is prepared sooner than a thread is woken


@dataclass(frozen=True, slots=True)
class Admitted:
    """A request that has passed its checks, and the choices that its reader will get."""

    message: Generate  # which has no request id yet
    choices: list[Choice]

    def numbered(self, request_id: int, adapter: AdapterInfo | None) -> Generate:
        """The message to send. The choices learn of its adapter too."""
        name = adapter.name if adapter else None
        for choice in self.choices:
            choice.adapter = name
        return replace(self.message, request=request_id, adapter=name)


def too_long(max_length: int, fact: str, param: str) -> InvalidRequest:
    """litellm and inspect-ai know this error by its first words, which are OpenAI's, or by "input length"."""
    advice = "Reduce the input length, or the output's"
    return InvalidRequest(f"This model's maximum context length is {max_length} tokens: {fact}. {advice}", param)


def is_quick(requests: Sequence[Request]) -> bool:
    """Whether admitting them is too little work to hand to a thread."""
    size = 0
    for request in requests:
        params = request.params
        size += len(params.logit_bias) + len(params.allowed_token_ids or ()) + len(params.listed_tokens)
        size += sum(len(prompt) + params.n for prompt in request.prompts) + sum(map(len, request.outputs))
    slow = (request.grammar or request.bad_words or request.prompt_masks or request.listed_rows for request in requests)
    return size <= _QUICK_SIZE and not any(slow)


class Admission:
    """Checks and tokenizes requests for one model."""

    def __init__(
        self,
        config: ModelConfig,
        tokenizer: Tokenizer,
        max_length: int,
        settings: Settings,
        routes: RouteFormat | None = None,
    ) -> None:
        self._routes = routes
        self._settings = settings
        self._config = config
        self._tokenizer = tokenizer
        self._max_length = max_length
        self._eos = eos_tokens(config, tokenizer)

    def admit(self, requests: Sequence[Request], one_response: bool) -> list[Admitted]:
        """All of them or none. Their choices are numbered through."""
        admitted, first_choice, entries = [], 0, 0
        for request in requests:
            params = checked_params(request, self._config.vocab_size, self._settings)
            outputs = one_for_each(request.outputs, len(request.prompts))
            prompts = [self._prompt(source, request) for source in request.prompts]
            tokens = [prompt.tokens for prompt in prompts]
            params = with_masks(params, request, tokens, self._config.vocab_size, self._settings)
            if self._settings.logprobs_mode and not request.names_logprobs_mode:
                params = replace(params, logprobs_mode=self._settings.logprobs_mode)
            params = self._with_routes(params, min(len(prompt.tokens) for prompt in prompts))
            if one_response:
                entries += params.n * sum(known_entries(params, *pair) for pair in zip(tokens, outputs, strict=True))
                self._settings.check("max_response_entries", entries, RESPONSE_ENTRIES, "n" if params.n > 1 else None)
            params = self._fitted(params, [len(prompt.tokens) for prompt in prompts])
            end_tokens = tuple(sorted({*params.stop_token_ids, *(() if params.ignore_eos else self._eos)}))
            for output in outputs:
                check_output(output, params, end_tokens, self._config.vocab_size)
            grammar = self._grammar(request.grammar, end_tokens) if request.grammar else None
            form = self._routes if params.return_routed_experts else None
            choices = [
                Choice(prompt, seed, params, RouteLog(form) if form else None, resumed=output)
                for prompt, output in zip(prompts, outputs, strict=True)
                for seed in choice_seeds(params.seed, params.n)
            ]
            message = Generate(
                request=-1,
                prompts=tuple(tokens),
                params=params,
                seeds=tuple(choice.seed for choice in choices),
                end_tokens=end_tokens,
                cache_salt=request.cache_salt,
                first_choice=first_choice,
                grammar=grammar,
                banned=self._banned(request.bad_words),
                priority=request.priority,
                outputs=outputs if any(outputs) else (),
            )
            admitted.append(Admitted(message, choices))
            first_choice += len(choices)
        return admitted

    def _prompt(self, source: str | tuple[int, ...], request: Request) -> Prompt:
        prompt = self._tokenized(source, request) if isinstance(source, str) else Prompt(source)
        max_tokens = request.params.max_tokens
        needed = max(1, request.params.min_tokens) if max_tokens is None else max_tokens
        most = max(1, self._max_length - needed) if request.truncate_to == -1 else request.truncate_to
        if most is not None and len(prompt.tokens) > most:
            has_added = isinstance(source, str) and request.add_special_tokens is not False
            added = self._tokenizer.added if has_added else ((), ())
            prompt = Prompt(source := truncated(prompt.tokens, most, request.truncation_side, added))
        if (length := len(prompt.tokens)) == 0:
            raise InvalidRequest("a prompt is empty; it needs at least one token", "prompt")
        if length + needed > self._max_length:
            output = f"{needed} of output" if max_tokens is None else f"max_tokens of {max_tokens}"
            raise self._too_long(
                f"the prompt's {length} tokens plus {output} exceed",
                "prompt" if length > self._max_length or max_tokens is None else "max_tokens",
            )
        check_token_ids("prompt", prompt.tokens, self._config.vocab_size)
        return self._tokenizer.decode(source) if request.echo and not isinstance(source, str) else prompt

    def _tokenized(self, text: str, request: Request) -> Prompt:
        most = self._max_length if request.truncate_to is None else sys.maxsize
        if len(text) <= most * self._tokenizer.vocabulary.longest_piece:
            self._settings.check("max_text_length", len(text), "the length of a prompt", "prompt")
            with contextlib.suppress(TooManyTokens):
                return self._tokenizer.encode(text, request.add_special_tokens, request.echo, most)
        raise self._too_long(f"a prompt of {len(text)} characters cannot fit", "prompt")

    def _too_long(self, fact: str, param: str) -> InvalidRequest:
        limit = f"context length of {self._max_length} (--context-length)"
        if self._max_length < self._config.context_length:
            limit = f"KV pool of {self._max_length} (--max-total-tokens)"
        return too_long(self._max_length, f"{fact} the {limit}", param)

    def _fitted(self, params: GenerationParams, lengths: list[int]) -> GenerationParams:
        if (start := params.prompt_logprobs_start) > min(lengths):
            raise InvalidRequest(
                f"logprob_start_len of {start} is past the prompt's {min(lengths)} tokens", "logprob_start_len"
            )
        return replace(params, max_tokens=self._max_length - max(lengths)) if params.max_tokens is None else params

    def _with_routes(self, params: GenerationParams, shortest: int) -> GenerationParams:
        """An offset alone asks for nothing: some clients send it to every server."""
        asked, start = params.return_routed_experts, params.routed_experts_prompt_start
        if asked and not self._routes:
            cure = "start the server with --enable-return-routed-experts"
            raise InvalidRequest(f"return_routed_experts is not available: {cure}", "return_routed_experts")
        wanted = self._routes is not None and asked is not False
        if wanted and not -1 <= start <= shortest:
            name = "routed_experts_prompt_start"
            raise InvalidRequest(f"{name} must be from -1 to the prompt's {shortest} tokens, not {start}", name)
        return replace(params, return_routed_experts=wanted, routed_experts_prompt_start=start if wanted else 0)

    def _grammar(self, grammar: Grammar, end_tokens: tuple[int, ...]) -> str:
        """The scheduler's workers check the rest."""
        if not self._tokenizer.vocabulary.spells_bytes:
            raise InvalidRequest("structured output needs a byte-level BPE or SentencePiece tokenizer")
        if not end_tokens:
            raise InvalidRequest("structured output needs a token to end on, so ignore_eos must be false", "ignore_eos")
        subject = f"the size of {grammar.field} in bytes"
        self._settings.check("max_grammar_bytes", grammar.size, subject, param_of(grammar.field))
        return msgspec.json.encode(grammar).decode()

    def _banned(self, words: tuple[str, ...]) -> tuple[tuple[int, ...], ...]:
        """Each word as it is spelled at the start of a text and after a space."""
        texts = (space + word.strip() for word in words for space in ("", " "))
        runs = {self._tokenizer.encode(text, add_special_tokens=False, echo=False).tokens for text in texts}
        return tuple(sorted(run for run in runs if run and max(run) < self._config.vocab_size))
