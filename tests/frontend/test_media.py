"""An image, a sound or a video is refused by name, in every place where a client may put one."""

import numpy as np
import pytest

from samebit.base.errors import InvalidRequest
from samebit.config.limits import Limits
from samebit.tokenizer_manager.chat.messages import plain_messages

from support.client import CHAT, COMPLETIONS, GENERATE, TOKENS, refusal, whole

URL = "data:image/png;base64,AAAA"
ASKED = {"role": "user", "content": "Sea"}
BODIES = {
    COMPLETIONS: {"prompt": "Sea"},
    CHAT: {"messages": [ASKED], "max_tokens": 2},
    GENERATE: {"text": "Sea"},
    TOKENS: {"token_ids": [1], "sampling_params": {"max_tokens": 2}},
    "/tokenize": {"messages": [ASKED]},
}
FIELDS = dict.fromkeys(["image_data", "audio_data", "video_data", "images"], (URL,))
FIELDS |= {"content_parts": [{"type": "image_url"}], "features": {"mm_hashes": {}}, "multi_modal_data": {"image": URL}}


@pytest.mark.parametrize("route", BODIES)
async def test_in_a_field_of_its_own(client, route):
    for name, value in FIELDS.items():
        assert (await refusal(client, route, **BODIES[route], **{name: value}))[0] == name
    await whole(client, route, **BODIES[route], **dict.fromkeys(FIELDS))


@pytest.mark.parametrize("route", [CHAT, "/tokenize"])
async def test_in_a_message(client, route):
    for name, message in [
        ("image_url", {"content": [{"type": "image_url", "image_url": {"url": URL}}]}),
        ("audio_url", {"content": ["Sea", {"audio_url": URL}]}),
        ("image", {"content": {"type": "image", "image": URL}}),
        ("images", {"images": [URL]}),
        ("video", {"video": URL}),
    ]:
        assert name in (await refusal(client, route, messages=[ASKED | message]))[1]
    await whole(client, route, **BODIES[route] | {"messages": [ASKED | {"images": [], "audio": None}]})


def test_as_an_array_in_python():
    for message in {"image": np.zeros((2, 2))}, {"content": [{"type": "image", "image": np.zeros((2, 2))}]}:
        with pytest.raises(InvalidRequest, match=r"image'? is not supported"):
            plain_messages([ASKED | message], Limits())
