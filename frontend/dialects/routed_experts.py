"""A finished choice's routed experts, as vLLM and SGLang write them."""

import base64
import io

from samebit.tokenizer_manager.route_log import RouteLog


def as_npy(log: RouteLog) -> str | None:
    """vLLM's form: a .npy file in base64."""
    import numpy as np  # here, since this process has no other need of it

    if (routes := log.array()) is None:
        return None
    np.save(file := io.BytesIO(), routes)
    return base64.b64encode(file.getbuffer()).decode()


def as_int32(log: RouteLog) -> str:
    """SGLang's form: bare int32 in base64."""
    routes = log.array()
    return "" if routes is None else base64.b64encode(routes.astype("<i4").tobytes()).decode()
