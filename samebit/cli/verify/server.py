"""The server that rescores."""

import asyncio
import json
import uuid
from typing import Any

import aiohttp

from samebit.base.errors import FatalError
from samebit.cli.verify.records import BadRecord, Claim


class Rescorer:
    """A client that has a server score a claim's tokens again."""

    def __init__(self, session: aiohttp.ClientSession, url: str) -> None:
        self._session = session
        self._url = url
        self._salt = uuid.uuid4().hex  # so that nothing comes from the cache that the rollouts themselves left

    async def weight_version(self) -> str:
        status, reply = await self._call("GET", "/get_weight_version")
        if status != 200 or "weight_version" not in reply:
            raise self._refusal(status, reply)
        return str(reply["weight_version"])

    async def rescore(self, claim: Claim, temperature: float) -> tuple[list[float], str]:
        """The logprobs, and the version of the weights that gave them."""
        body = {
            "input_ids": claim.tokens,
            "sampling_params": {"max_new_tokens": 0},
            "return_logprob": True,
            "logprob_start_len": len(claim.tokens) - len(claim.logprobs) - 1,
            "prompt_logprobs_temperature": temperature or 1,  # greedy logprobs are raw
            "cache_salt": self._salt,
        }
        while True:
            status, reply = await self._call("POST", "/generate", json=body)
            if status in (400, 413):
                raise BadRecord(f"the server refuses it: {_message(reply)}")
            if status not in (200, 429):
                raise self._refusal(status, reply)
            if status == 200 and (meta := reply["meta_info"])["finish_reason"]["type"] != "abort":  # by a trainer
                return [logprob for logprob, *_ in meta["input_token_logprobs"][1:]], meta["weight_version"]
            await asyncio.sleep(1)

    async def _call(self, method: str, route: str, **options: Any) -> tuple[int, dict[str, Any]]:
        try:
            async with self._session.request(method, self._url + route, **options) as response:
                reply = json.loads(await response.read())
        except (aiohttp.ClientError, TimeoutError) as error:
            raise FatalError(f"cannot reach {self._url}: {error or type(error).__name__}") from None
        except ValueError:
            reply = None
        if not isinstance(reply, dict):
            raise FatalError(f"{self._url}{route} did not answer as samebit does")
        return response.status, reply

    def _refusal(self, status: int, reply: dict[str, Any]) -> FatalError:
        return FatalError(f"{self._url} answered {status}: {_message(reply)}")


def _message(reply: dict[str, Any]) -> str:
    error = reply.get("error", reply)
    return str(error.get("message", error) if isinstance(error, dict) else error)[:500]
