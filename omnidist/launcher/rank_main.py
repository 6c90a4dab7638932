"""Runs a rank's program as Python itself would, and tells omnidist how the program has ended.

    python [flags] rank_main.py (script | -m module | -c code) [arguments]

Only the top frame sees a `SystemExit`, and so knows whether the rank has failed, and why. The
program must not notice that frame, so this script imports nothing of omnidist, and little else.
"""

import builtins
import os
import runpy
import sys
import zipimport
from importlib.machinery import BuiltinImporter, SourceFileLoader
from types import CodeType, ModuleType, TracebackType


def run_program(main: ModuleType) -> None:
    run_module = runpy._run_module_as_main  # type: ignore[attr-defined]  # what Python calls too
    vars(main).update(__builtins__=builtins, __loader__=BuiltinImporter)
    if sys.version_info < (3, 14):
        main.__annotations__ = {}
    del sys.orig_argv[-len(sys.argv)]
    del sys.argv[: 2 if sys.argv[1] == "--" else 1]
    # Unless a flag forbids it, Python has put this script's folder first on the path.
    is_path_safe = sys.flags.isolated or getattr(sys.flags, "safe_path", False)
    if not is_path_safe:
        del sys.path[0]
    if sys.argv[0] == "-c":
        sys.path[:0] = [] if is_path_safe else [""]
        exec(compile_command(sys.argv.pop(1)), vars(main))
    elif sys.argv[0] == "-m":
        sys.path[:0] = [] if is_path_safe else [os.getcwd()]
        run_module(sys.argv.pop(1))
    elif is_archive(path := absolute(sys.argv[0])):
        sys.path.insert(0, path)
        run_module("__main__", False)
    elif os.path.isfile(path) and not path.endswith(".pyc"):
        sys.path[:0] = [] if is_path_safe else [os.path.dirname(os.path.realpath(path))]
        loader = SourceFileLoader("__main__", path)
        vars(main).update(__file__=path, __loader__=loader)
        if sys.version_info < (3, 15):
            vars(main).update(__cached__=None)
        exec(compile(loader.get_data(path), path, "exec"), vars(main))
    else:  # Leave it to Python, which also says what is wrong, if anything.
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])


def compile_command(source: str) -> CodeType:
    """Compile the code of `-c`. From Python 3.13 on, tracebacks must be able to show its lines."""
    code = compile(source, "<string>", "exec")
    if sys.version_info >= (3, 13):
        import linecache

        # The first releases of 3.13 keep the lines by the file's name.
        key = code if hasattr(linecache, "_interactive_cache") else "<string>"
        linecache._register_code(key, source, "<string>")
    return code


def absolute(path: str) -> str:
    return path if os.path.isabs(path) else os.path.join(os.getcwd(), path)  # not normalised


def is_archive(path: str) -> bool:
    """Return whether the path is a folder or a zip file, whose `__main__.py` Python would run."""
    try:
        return os.path.isdir(path) or bool(zipimport.zipimporter(path))
    except zipimport.ZipImportError:
        return False


def hide_from_traceback() -> None:
    """Leave this script's frames out of the exception that is about to end the process."""
    hook = sys.excepthook

    def strip(kind: type[BaseException], error: BaseException, tb: TracebackType | None) -> None:
        while tb and tb.tb_frame.f_globals is globals():
            tb = tb.tb_next
        sys.excepthook = hook
        hook(kind, error.with_traceback(tb), tb)

    sys.excepthook = strip


if __name__ == "__main__":
    sys.modules["_omnidist_rank_main"] = sys.modules["__main__"]  # `Process` looks for this name.
    sys.modules["__main__"] = ModuleType("__main__")
    if "__mp_main__" in sys.modules:  # `site` has imported multiprocessing, which sets this alias.
        sys.modules["__mp_main__"] = sys.modules["__main__"]
    try:
        run_program(sys.modules["__main__"])
    except SystemExit:
        raise
    except BaseException:
        hide_from_traceback()
        raise
    finally:
        if hooks := sys.modules.get("omnidist.launcher.rank_hooks"):
            hooks.after_program()
