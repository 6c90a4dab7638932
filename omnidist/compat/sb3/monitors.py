"""Gives each rank its own `Monitor` file when several ranks have opened the same one."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from stable_baselines3.common.monitor import Monitor, ResultsWriter
from stable_baselines3.common.vec_env import VecEnv, VecMonitor

from omnidist.compat.sb3.envs import innermost, vec_wrappers
from omnidist.ops.values import all_gather_object, barrier
from omnidist.rl.sub_envs import call_on_each, layers
from omnidist.runtime.identity import get_rank


def separate_monitors(envs: list[VecEnv]) -> None:
    """Give each rank its own file in place of any that several ranks have opened. Collective.

    The lowest rank keeps the name, and the others add their rank to it. Even the first file is made
    again, since every rank has truncated it and written a header, which may have garbled it.
    """
    rank, own = get_rank(), _on_all_monitors(envs, _file_of)
    ranks = all_gather_object(own)
    if sum(map(len, ranks)) == len(set().union(*ranks)):
        return
    names = {}
    for name in own:
        if len(writers := [each for each, files in enumerate(ranks) if name in files]) > 1:
            own_name = f"{name.removesuffix(Monitor.EXT)}rank{rank}.{Monitor.EXT}"
            names[name] = name if rank == writers[0] else own_name
    _on_all_monitors(envs, _close, names)
    barrier()
    for name in names:  # on every rank, since the hosts may not share the folder
        Path(name).unlink(missing_ok=True)
    barrier()
    _on_all_monitors(envs, _reopen, names)


def _on_all_monitors(envs: list[VecEnv], function: Callable[..., Any], *args: Any) -> set[Any]:
    """Call `function` on each monitor that opened its file with "w", and return the results."""
    results = set()
    for env in envs:
        results |= _on_monitors(env, function, *args)
        results.update(*call_on_each(innermost(env), _on_monitors, function, *args))
    return results


def _on_monitors(env: Any, function: Callable[..., Any], *args: Any) -> set[Any]:
    return {
        function(each, *args)
        for each in (vec_wrappers(env) if isinstance(env, VecEnv) else layers(env))
        if isinstance(each, Monitor | VecMonitor) and isinstance(each.results_writer, ResultsWriter)
        if each.results_writer.file_handler.mode.startswith("w")  # Appending ranks do no harm.
    }


def _file_of(monitor: Any) -> str:
    return str(monitor.results_writer.file_handler.name)


def _close(monitor: Any, names: Mapping[str, str]) -> None:
    if _file_of(monitor) in names:
        monitor.results_writer.close()


def _reopen(monitor: Any, names: Mapping[str, str]) -> None:
    """Open the new file, and write into it the episodes that the monitor remembers."""
    writer = monitor.results_writer
    if writer.file_handler.closed and (name := names.get(_file_of(monitor))):
        spec = getattr(monitor, "spec", None)
        header = {"t_start": monitor.t_start, "env_id": str(spec and spec.id)}
        monitor.results_writer = ResultsWriter(name, header, writer.logger.fieldnames[3:])
        if isinstance(monitor, Monitor):
            columns = monitor.episode_returns, monitor.episode_lengths, monitor.episode_times
            for row in zip(*columns, strict=True):
                monitor.results_writer.write_row(dict(zip("rlt", row, strict=True)))
