"""`samebit verify` on some records, against the scripted server."""

import json

import pytest

from support.client import GENERATE, audit, whole
from support.records import NATIVE, PROMPT


@pytest.fixture
def saved(tmp_path):
    def saved(records):
        data = records if isinstance(records, bytes) else "".join(json.dumps(one) + "\n" for one in records).encode()
        (file := tmp_path / "rollouts.jsonl").write_bytes(data)
        return file

    return saved


@pytest.fixture
def check(client, saved):
    async def check(records, *flags):
        return await audit(saved(records), client.make_url(""), *flags)

    return check


@pytest.fixture
async def plain(client):
    reply = await whole(client, GENERATE, **NATIVE, logprobs_mode="raw")
    logprobs = [logprob for logprob, *_ in reply["meta_info"]["output_token_logprobs"]]
    return {"prompt_ids": PROMPT, "output_ids": reply["output_ids"], "logprobs": logprobs}
