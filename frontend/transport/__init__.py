"""HTTP itself, the same for every route: connections, keys, load limits, bodies, responses and the request log."""
