"""The environment in which a Ray cluster talks to nothing but loopback."""


def local_ray(home):
    # Without this file Ray asks the clouds' metadata services where it is, even with its usage stats off.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    on_loopback = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # on any system
    as_others = {"RAY_worker_niceness": "0"}  # or its workers would starve beside other tests
    return on_loopback | as_others | {"HOME": str(home), "RAY_USAGE_STATS_ENABLED": "0"}
