"""The three processes as one object: starts them, watches them and ends them together."""

import asyncio
import contextlib
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NoReturn

from samebit._child import Assignment, child
from samebit._errors import StartupError, Unavailable
from samebit._heartbeat import Watchdog
from samebit._messages import Alive, Hello, Ready, StartupFailed, ToManager
from samebit._model_config import ModelConfig, read_model_config
from samebit._model_files import fetch_weights, find_model
from samebit._ring import Link
from samebit._settings import Settings
from samebit.kernels._cpu import choose_build
from samebit.tokenizer_manager._manager import TokenizerManager
from samebit.tokenizer_manager._tokenizer import Tokenizer

_LONGEST_SOCKET_FOLDER = 60  # a Unix socket's whole path has to fit in about 100 bytes


def prepare_model(settings: Settings) -> ModelConfig:
    """Downloads the model if need be. The quick checks come before the weights."""
    if settings.kernels not in ("auto", "triton"):
        if settings.device == "cuda":
            raise StartupError(f"--device cuda runs --kernels triton, not {settings.kernels}")
        choose_build(settings.kernels)
    needs_weights = settings.load_format != "dummy"
    folder = find_model(settings.model_path, needs_weights, settings.trust_remote_code)
    config = read_model_config(folder, settings)
    if needs_weights:
        fetch_weights(settings.model_path, folder)
    return config


class Engine:
    def __init__(self, settings: Settings, config: ModelConfig) -> None:
        self.ready = asyncio.Event()
        self._settings = settings
        self._config = config
        self._manager: TokenizerManager | None = None
        self._watchdog = Watchdog(settings.watchdog_timeout)

    def manager(self) -> TokenizerManager:
        if self._manager is None:
            raise Unavailable("the server is shutting down" if self.ready.is_set() else "the server is starting")
        return self._manager

    async def run(self, farewell: str = "the server is shutting down") -> NoReturn:
        """Serves until it is cancelled, or raises StartupError. Either way open requests fail and no child is left."""
        async with contextlib.AsyncExitStack() as stack:
            fits = len(tempfile.gettempdir().encode()) <= _LONGEST_SOCKET_FOLDER
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="samebit-", dir=None if fits else "/tmp"))
            link: Link[ToManager] = stack.enter_context(contextlib.closing(Link(Path(folder), "manager")))
            assignment = Assignment(folder, self._settings, self._config)
            scheduler = await stack.enter_async_context(child("scheduler", assignment))
            detokenizer = await stack.enter_async_context(child("detokenizer", assignment))
            serving = asyncio.create_task(self._serve(link, Path(folder)))
            watching = asyncio.create_task(self._watch())
            parts = [scheduler, detokenizer, serving, watching]
            reason = farewell
            try:
                done, _ = await asyncio.wait(parts, return_when=asyncio.FIRST_COMPLETED)
                error, *_ = [task.exception() for task in done]
                assert error is not None
                reason = str(error)
                raise error
            finally:
                serving.cancel()
                watching.cancel()
                if self._manager is not None:
                    self._manager.shut_down(reason)
                self._manager = None

    async def _watch(self) -> NoReturn:
        await self.ready.wait()  # loading takes as long as it takes
        await self._watchdog.watch()

    async def _serve(self, link: Link[ToManager], sockets: Path) -> NoReturn:
        loader = ThreadPoolExecutor(1)  # not the loop's own, for which shutting down would have to wait
        loading = loader.submit(
            Tokenizer.load, self._config.folder, self._config.chat_template, self._settings.trust_remote_code
        )
        loader.shutdown(wait=False)
        tokenizer = await asyncio.wrap_future(loading)
        link.send([Hello(tokenizer.json)])
        ready = None
        while ready is None:
            ready = next((message for message in await link.receive_async() if not isinstance(message, Alive)), None)
        if isinstance(ready, StartupFailed):
            raise StartupError(ready.reason)
        assert isinstance(ready, Ready)
        shutil.rmtree(sockets)  # the ring is closed, so from now on no way of ending can leave a file behind
        self._manager = manager = TokenizerManager(self._config, tokenizer, ready, link.send, self._settings)
        self.ready.set()
        while True:
            messages = await link.receive_async()
            self._watchdog.hear(messages)
            manager.receive(messages)
            await asyncio.sleep(0)  # a full inbox must not keep the readers from running
