"""Reads and checks the OMNIDIST_* environment variables."""

import difflib
import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass

from omnidist.errors import warn

_PREFIX = "OMNIDIST_"
_VARIABLES = [
    _PREFIX + name
    for name in ("TRANSPORT", "TIMEOUT", "STALL_WARNING", "GRACE", "STRICT", "TRACE", "LAUNCHER")
]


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
    """Parse the variables; an empty one counts as unset. A bad value raises `ValueError`."""
    transport = read_word(env, "OMNIDIST_TRANSPORT") or Settings.transport
    if transport not in ("auto", "shm", "gloo"):
        raise ValueError(f"OMNIDIST_TRANSPORT must be auto, shm or gloo, not {transport!r}")
    minutes = _duration(env, "DIST_TIMEOUT_MINUTES", Settings.timeout / 60)
    return Settings(
        transport=transport,
        timeout=_duration(env, "OMNIDIST_TIMEOUT", minutes * 60),
        stall_warning=_duration(env, "OMNIDIST_STALL_WARNING", Settings.stall_warning),
        grace=_duration(env, "OMNIDIST_GRACE", Settings.grace, may_be_0=True),
        strict=read_switch(env, "OMNIDIST_STRICT"),
        trace=read_switch(env, "OMNIDIST_TRACE"),
        is_timeout_set=any(read_word(env, n) for n in ("OMNIDIST_TIMEOUT", "DIST_TIMEOUT_MINUTES")),
    )


def read_word(env: Mapping[str, str], name: str) -> str:
    return env.get(name, "").strip().lower()


def read_switch(env: Mapping[str, str], name: str) -> bool:
    text = read_word(env, name)
    if text in ("1", "true", "yes", "on"):
        return True
    if text in ("", "0", "false", "no", "off"):
        return False
    raise ValueError(f"{name} must be 1 or 0 (or on, off, true, false, yes, no), not {env[name]!r}")


def warn_of_unknown_variables(env: Mapping[str, str]) -> None:
    for name in env:
        if name.upper().startswith(_PREFIX) and name not in _VARIABLES:
            _warn_of_variable(name)


@functools.cache
def _warn_of_variable(name: str) -> None:
    [nearest] = difflib.get_close_matches(name.upper(), _VARIABLES, n=1, cutoff=0)
    warn(f"the variable {name} is unknown, and has no effect. The nearest name is {nearest}.")


def _duration(env: Mapping[str, str], name: str, default: float, may_be_0: bool = False) -> float:
    text = read_word(env, name)
    if not text:
        return default
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not (0 < value < math.inf or (may_be_0 and value == 0)):
        least = "of at least 0" if may_be_0 else "above 0"
        raise ValueError(f"{name} must be a finite number {least}, not {env[name]!r}")
    return value
