"""Reconstructs the command line and the starting directory of this process, to run it again."""

import os
import re
import sys
import traceback
from collections.abc import Sequence

from omnidist.errors import LaunchError

# Our mpirun sets this to its Python, for the `mpirun` and `mpiexec` scripts on the ranks' PATH.
PYTHON_VARIABLE = "_OMNIDIST_PYTHON"

_USE_LAUNCH = "Put the work in a function, and run it with omnidist.launch(fn, parallel)."
_UNREPEATABLE_CALLERS = {
    "IPython": "in a notebook or IPython",
    "marimo": "in a notebook",
    "_pytest": "under pytest",
    "unittest": "under unittest",
    "multiprocessing": "in a multiprocessing child",
}
# Under `python -m` with one of these, every exit has status 0, and all ranks would write one file.
_WRAPPERS = ("cProfile", "profile", "profiling.tracing", "trace", "pdb")
_DESCRIPTOR_PATTERN = r"(?:^|[=,@])/(?:dev|proc/self)/fd/(\d{1,9})$"


def split_arguments(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """Split Python's arguments into the interpreter's flags, and the program with its arguments."""
    flags: list[str] = []
    rest = list(arguments)
    while rest and rest[0].startswith("-") and rest[0] != "-":
        flag = rest.pop(0)
        if flag == "--":  # Needed only before a script whose name starts with a dash.
            return flags, [flag, *rest] if rest and rest[0].startswith("-") else rest
        if flag.startswith("--"):
            flags += [flag, rest.pop(0)] if flag == "--check-hash-based-pycs" else [flag]
            continue
        # Short flags may be run together, up to the first that takes a value.
        at = next((i for i, letter in enumerate(flag) if letter in "cmWX"), len(flag))
        flags += [flag[:at]] if at > 1 else []
        if at < len(flag):
            option = [f"-{flag[at]}", flag[at + 1 :] or rest.pop(0)]
            if flag[at] in "cm":
                return flags, option + rest
            flags += option
    return flags, rest


def interpreter_command() -> list[str]:
    """Return this interpreter with its flags, except -i: a rank must not wait at a prompt."""
    command = [sys.executable]
    flags = iter(split_arguments(sys.orig_argv[1:])[0])
    for flag in flags:
        if flag in ("-W", "-X", "--check-hash-based-pycs"):
            command += [flag, next(flags)]
        elif flag.replace("i", "") != "-":
            command.append(flag.replace("i", ""))
    return command


def with_top_frame(command: Sequence[str]) -> list[str]:
    """Return a command for this Python that runs its program under `rank_main.py`."""
    try:
        flags, program = split_arguments(command[1:])
    except IndexError:  # Python will say which value is missing.
        return list(command)
    # Without a program Python reads its input, and with -x it would skip our script's first line.
    if not program or any(re.fullmatch(r"-\w*x\w*", flag) for flag in flags):
        return list(command)
    return [command[0], *flags, os.path.join(os.path.dirname(__file__), "rank_main.py"), *program]


def own_arguments() -> list[str]:
    return split_arguments(sys.orig_argv[1:])[1]


def is_unbuffered() -> bool:
    return any(re.fullmatch(r"-\w*u\w*", flag) for flag in split_arguments(sys.orig_argv[1:])[0])


def check_repeatable(arguments: Sequence[str]) -> None:
    """Raise `LaunchError` if an argument names a descriptor of this process, as `<(...)` does."""
    for argument in arguments:
        if (found := re.search(_DESCRIPTOR_PATTERN, argument)) and int(found[1]) > 2:
            raise LaunchError(
                f"fork() runs the command again, but {argument} is a pipe or descriptor of this "
                "process, as from <(...), which cannot be read again. Write it to a file."
            )


def repeatable_arguments() -> list[str]:
    """Return the script and its arguments, or raise `LaunchError` if they cannot be run again."""
    arguments = own_arguments()
    packages = {
        str(frame.f_globals.get("__name__")).partition(".")[0]
        for frame, _ in traceback.walk_stack(None)
    }
    if callers := [
        where for package, where in _UNREPEATABLE_CALLERS.items() if package in packages
    ]:
        where = callers[0]
    elif hasattr(sys, "ps1") or sys.flags.interactive:
        where = "in an interactive session"
    elif not arguments or not (arguments[0] in ("-c", "-m", "--") or _is_script(arguments[0])):
        where = "in a script that was piped in, or is no longer on disk"
    else:
        _refuse_wrappers(arguments, packages)
        return arguments
    raise LaunchError(f"fork() runs the command again, which cannot work {where}. {_USE_LAUNCH}")


def _refuse_wrappers(arguments: list[str], packages: set[str]) -> None:
    if arguments[0] == "-m" and arguments[1] in _WRAPPERS:
        raise LaunchError(
            f"fork() runs the command again, which cannot work under -m {arguments[1]}: it hides "
            "a failure's status, and all ranks would share its output. Use it from inside the "
            "script, after fork(), with a file for each rank; or run a single process."
        )
    active_coverage = "coverage" in packages and sys.modules["coverage"].Coverage.current()
    if active_coverage and not active_coverage.get_option("run:parallel"):
        raise LaunchError(
            "fork() runs the command again, so under `coverage run` all ranks would write one "
            "file. Use `coverage run -p`, and then `coverage combine`."
        )


def _is_script(path: str) -> bool:
    path = os.path.join(START_DIRECTORY or "", path)
    is_stream = path.startswith(("/dev/stdin", "/dev/fd/", "/proc/self/fd/"))
    return not is_stream and (os.path.isfile(path) or os.path.isdir(path))


def _start_directory() -> str | None:
    """Return the directory in which Python started, if it can be found, else the current one."""
    try:
        current = os.getcwd()
    except FileNotFoundError:
        current = None
    arguments = own_arguments()
    main = sys.modules.get("__main__")
    file = getattr(main, "__file__", None) or ""
    if arguments[:1] == ["-m"]:
        if current in sys.path:  # True unless the script has changed directory.
            return current
        # -m puts the start directory first on sys.path, unless -P is set or sys.path was edited.
        module = os.path.join(sys.path[0], *arguments[1].split("."))
        plausible = file.startswith(module) or sys.path[0] == os.environ.get("PWD")
        if plausible and not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
            return sys.path[0]
    elif arguments and arguments[0] != "-c" and not os.path.isabs(arguments[0]):
        # Python made the script's path absolute by putting the start directory in front.
        for script in (arguments[0], os.path.join(arguments[0], "__main__.py")):
            if file.endswith(os.sep + script):
                return file.removesuffix(script)
    return current


START_DIRECTORY = _start_directory()
