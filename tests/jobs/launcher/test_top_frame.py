"""A program cannot tell that it runs under `rank_main.py`. The oracle is plain Python."""

import py_compile
import subprocess
import sys
import zipapp

import pytest

from omnidist.launcher.command import with_top_frame

PROGRAM = """\
"A docstring."
import atexit, multiprocessing, pickle, sys
class Point:
    x: int = 1
def describe():
    main = sys.modules["__main__"]
    names = "__file__", "__cached__", "__package__", "__doc__", "__name__"
    print([getattr(main, name, "absent") for name in names], main.__spec__ and main.__spec__.name)
    print(sorted(globals()), type(__loader__), type(__builtins__), vars(main) is globals())
    print(sys.argv, sys.orig_argv, sys.path, sys.flags, "omnidist" in sys.modules)
class Finalised:
    def __del__(self):
        print("finalised")
def fail():
    local = Finalised()
    exec(sys.argv[-1])
if __name__ == "__main__":
    describe()
    print(pickle.dumps(Point()))
    if "spawn" in sys.argv:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            print(type(pool.apply(Point)) is Point)
    atexit.register(print, "exit handler")
    fail()
"""


@pytest.fixture
def folder(tmp_path):
    for name in "train.py", "-odd.py", "pkg/__main__.py", "pkg/train.py":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(PROGRAM)
    (tmp_path / "link.py").symlink_to("pkg/train.py")
    (tmp_path / "broken.py").write_text("def f(:\n")
    (tmp_path / "latin.py").write_bytes(b"# coding: latin-1\r\nprint(ascii('\xe9'))\r\n")
    (tmp_path / "bom.py").write_bytes(b"\xef\xbb\xbfprint(1)")
    (tmp_path / "junk.py").write_text("not Python\nprint(2)")
    zipapp.create_archive(tmp_path / "pkg", tmp_path / "app.pyz")
    py_compile.compile(tmp_path / "train.py", tmp_path / "compiled.pyc")
    return tmp_path


@pytest.mark.parametrize(
    "line",
    [
        "train.py spawn pass",
        "./pkg/../link.py -m -- 1/0",
        "-I -X dev -- -odd.py sys.exit(3)",
        "-m pkg.train spawn sys.exit('text')",
        "-O -m pkg 1/0",
        "-I -c PROGRAM pass",
        "-c PROGRAM raise(KeyboardInterrupt)",
        "pkg 1/0",
        "-I app.pyz pass",
        "compiled.pyc pass",
        "train.py sys.excepthook=lambda*e:print(e[2].tb_frame.f_code.co_filename);1/0",
        *["broken.py", "latin.py", "bom.py", "missing.py", "-m missing", "-x junk.py", "-", "-c"],
    ],
)
def test_a_program_runs_as_under_plain_python(folder, line):
    def outcome(command):
        done = subprocess.run(
            command, cwd=folder, input=b"print(3)", capture_output=True, timeout=60
        )
        return done.returncode, done.stdout.decode(), done.stderr.decode()

    plain = [sys.executable, *(PROGRAM if word == "PROGRAM" else word for word in line.split())]
    assert outcome(with_top_frame(plain)) == outcome(plain)
