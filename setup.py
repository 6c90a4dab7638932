"""Builds the C extension. Everything else is in setup.cfg."""

import os
import sys
import sysconfig
from glob import glob

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

# Free-threaded Python has no stable ABI, so there it is built for that one version.
STABLE_ABI = not sysconfig.get_config_var("Py_GIL_DISABLED")


class BuildForEveryPython(build_ext):
    """Python 3.15 would add the platform to the file's name, and older ones could not import it."""

    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + ".abi3.so"


extension = Extension(
    "omnidist.native._native",
    sources=sorted(glob("omnidist/native/*/*.c")),
    depends=sorted(glob("omnidist/native/*/*.h")),
    define_macros=[("Py_LIMITED_API", "0x030A0000")] if STABLE_ABI else [],
    py_limited_api=STABLE_ABI,
    # Fused multiply-adds would make the last bit of a mean depend on the processor.
    extra_compile_args=["-std=gnu11", "-O3", "-ffp-contract=off", "-fvisibility=hidden"],
    optional=True,  # Without a compiler the package runs on gloo.
)

setup(
    ext_modules=[extension] if sys.platform == "linux" else [],
    cmdclass={"build_ext": BuildForEveryPython if STABLE_ABI else build_ext},
    options={"bdist_wheel": {"py_limited_api": "cp310" if STABLE_ABI else False}},
)
