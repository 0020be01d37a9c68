"""AsyncLLM: requests as asynchronous generators."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Iterable, Sequence
from typing import Self

from samebit.base.errors import Unavailable
from samebit.llm.arguments import AsyncEngineArgs
from samebit.llm.background import Remote
from samebit.llm.client import EngineClient
from samebit.llm.inputs import Call, Prompt, RequestOutputKind, SamplingParams, refuse_lora
from samebit.llm.outputs import Fold, RequestOutput
from samebit.llm.weights import NamedTensors, pairs_in
from samebit.protocol.commands import ReleaseMemory, ResumeMemory
from samebit.tokenizer_manager.manager import TokenizerManager


class AsyncLLM(EngineClient):
    """The engine for asynchronous code, which streams each request's outputs.

    It is bound to no event loop, so it may be made outside one and used from several.
    """

    @classmethod
    def from_engine_args(cls, engine_args: AsyncEngineArgs) -> Self:
        """Blocks until the model is loaded."""
        return cls(engine_args)

    async def generate(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams,
        request_id: str,
        *,
        lora_request: None = None,
        priority: int = 0,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Ends after the output with `finished`. Cancelling or closing it aborts the request."""
        refuse_lora(lora_request)
        call = self._translator.call(prompt, sampling_params, request_id, priority)
        with contextlib.closing(Remote(self._engine, _outputs(self._engine.manager, call))) as outputs:
            while output := await asyncio.wrap_future(outputs.next()):
                yield output
                if output.finished:
                    return

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """The generators of these requests get a last output, with the finish reason `abort`. Other ids are ignored."""
        labels = (
            set(request_id) if isinstance(request_id, Iterable) and not isinstance(request_id, str) else {request_id}
        )
        with contextlib.suppress(Unavailable):  # then every request has ended already
            await asyncio.wrap_future(self._engine.call(lambda: self._engine.manager.abort(labels)))

    async def reset_prefix_cache(self) -> bool:
        """False if requests are open."""
        return await asyncio.wrap_future(self._engine.call(self._engine.manager.flush_cache))

    async def update_weights(self, named_tensors: NamedTensors, weight_version: str | int | None = None) -> str:
        """As LLM's. Open requests are computed again, and go on under the new weights."""
        with self._shared_tensors(weight_version) as shared:
            for name, tensor in pairs_in(named_tensors):
                shared.add(name, tensor)
                await asyncio.sleep(0)  # the caller's other tasks go on
            with shared.offered() as update:
                await asyncio.wrap_future(self._command(update))
        return self.weight_version

    async def sleep(self, level: int = 1) -> None:
        """As LLM's. Requests wait until `wake_up`."""
        await asyncio.wrap_future(self._command(ReleaseMemory(weights=level != 0)))

    async def wake_up(self, tags: Sequence[str] | None = None) -> None:
        tags = tags or ["kv_cache"]
        await asyncio.wrap_future(self._command(ResumeMemory(pool="kv_cache" in tags, weights="weights" in tags)))

    async def check_health(self) -> None:
        """Raises RuntimeError if the engine has ended."""
        await asyncio.wrap_future(self._engine.call(lambda: None))

    def shutdown(self) -> None:
        """vLLM's name for `close`."""
        self.close()


async def _outputs(manager: TokenizerManager, call: Call) -> AsyncGenerator[RequestOutput, None]:
    kind = call.sampling.output_kind
    async with manager.generate(call.request, one_response=False) as stream:
        fold = Fold(call, stream.choices, 0, manager.labels, delta=kind is RequestOutputKind.DELTA)
        async for chunks in stream.updates():
            for chunk in chunks:
                fold.add(chunk)
            if kind is not RequestOutputKind.FINAL_ONLY or not fold.unfinished:
                yield fold.take()
