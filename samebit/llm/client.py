"""What LLM and AsyncLLM have in common: an engine that ends when they do."""

import contextlib
import weakref
from concurrent.futures import Future
from typing import Any, Self

from samebit.llm.arguments import AsyncEngineArgs, default_logprobs_mode, to_settings
from samebit.llm.background import BackgroundEngine
from samebit.llm.inputs import Translator
from samebit.llm.weights import SharedTensors
from samebit.protocol.commands import Action
from samebit.tokenizer_manager.tokenizer_files import auto_tokenizer


class EngineClient:
    """The base of LLM and AsyncLLM."""

    def __init__(self, engine_args: AsyncEngineArgs) -> None:
        self._translator = Translator(engine_args.seed, default_logprobs_mode(engine_args))
        self._trust_remote_code = engine_args.trust_remote_code
        self._engine = BackgroundEngine(to_settings(engine_args))
        self._finalizer = weakref.finalize(self, self._engine.close)  # which also runs at exit

    @property
    def weight_version(self) -> str:
        """Of the weights that serve now."""
        return self._engine.manager.commands.state.weight_version

    @property
    def system_fingerprint(self) -> str:
        """Names all that decides the bits, with the weights that serve now."""
        return self._engine.manager.commands.state.system_fingerprint

    def get_tokenizer(self) -> Any:
        """The model's tokenizer, as transformers loads it."""
        config = self._engine.manager.config
        tokenizer = auto_tokenizer(config.tokenizer_folder, self._trust_remote_code)
        tokenizer.chat_template = config.chat_template or tokenizer.chat_template
        return tokenizer

    def close(self) -> None:
        """Ends the engine's processes. Requests that are still open raise RuntimeError."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _shared_tensors(self, version: str | int | None) -> contextlib.closing[SharedTensors]:
        return contextlib.closing(SharedTensors(self._engine.manager.runner_info.dtype, version))

    def _command(self, action: Action) -> Future[str]:
        return self._engine.submit(lambda: self._engine.manager.commands.run(action))
