"""Builds the two C++ extensions. Everything else is in pyproject.toml."""

import sys
from glob import glob

from pybind11.setup_helpers import Pybind11Extension, build_ext
from setuptools import setup

# OpenMP shares torch's thread pool. Apple's compiler lacks it, so the kernels use one thread there.
THREADS = ["-fopenmp"] if sys.platform == "linux" else []


def extension(name: str, folder: str, flags: list[str]) -> Pybind11Extension:
    # No -march flag: the kernels pick their instruction set at run time, so one wheel serves every CPU.
    return Pybind11Extension(
        name,
        sorted(glob(f"csrc/{folder}/*.cpp")),
        depends=sorted(glob(f"csrc/{folder}/*.h")),
        cxx_std=17,
        extra_compile_args=["-O3", "-pthread", *flags],
        extra_link_args=["-pthread", *flags],
    )


setup(
    ext_modules=[
        extension("megatron_ext.data._indices", "indices", []),
        extension("megatron_ext.kernels._cpu", "kernels", [*THREADS, "-ffp-contract=fast", "-Wno-psabi"]),
    ],
    cmdclass={"build_ext": build_ext},
)
