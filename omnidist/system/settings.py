"""The OMNIDIST_* environment variables, checked and typed."""

import math
from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Settings:
    transport: str = "auto"
    timeout: float = 10800
    stall_warning: float = 60
    grace: float = 30
    strict: bool = False
    trace: bool = False
    is_timeout_set: bool = False  # by the user, as opposed to being the default


def read_settings(env: Mapping[str, str]) -> Settings:
    """Raise a `ValueError` that names any variable with a bad value. Empty means unset."""
    transport = env.get("OMNIDIST_TRANSPORT") or Settings.transport
    if transport not in ("auto", "shm", "gloo"):
        raise ValueError(f"OMNIDIST_TRANSPORT must be auto, shm or gloo, not {transport!r}")
    minutes = _duration(env, "DIST_TIMEOUT_MINUTES", Settings.timeout / 60)
    return Settings(
        transport=transport,
        timeout=_duration(env, "OMNIDIST_TIMEOUT", minutes * 60),
        stall_warning=_duration(env, "OMNIDIST_STALL_WARNING", Settings.stall_warning),
        grace=_duration(env, "OMNIDIST_GRACE", Settings.grace),
        strict=read_switch(env, "OMNIDIST_STRICT"),
        trace=read_switch(env, "OMNIDIST_TRACE"),
        is_timeout_set=bool(env.get("OMNIDIST_TIMEOUT") or env.get("DIST_TIMEOUT_MINUTES")),
    )


def read_switch(env: Mapping[str, str], name: str) -> bool:
    text = env.get(name, "")
    if text.lower() in ("1", "true", "yes", "on"):
        return True
    if text.lower() in ("", "0", "false", "no", "off"):
        return False
    raise ValueError(f"{name} must be 1 or 0 (or on, off, true, false, yes, no), not {text!r}")


def _duration(env: Mapping[str, str], name: str, default: float) -> float:
    text = env.get(name)
    if not text:
        return default
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 < value < math.inf:
        raise ValueError(f"{name} must be a finite number above 0, not {text!r}")
    return value
