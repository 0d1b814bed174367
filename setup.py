"""Builds the two C++ extensions. Everything else is in pyproject.toml."""

from glob import glob

from pybind11.setup_helpers import Pybind11Extension, build_ext
from setuptools import setup


def extension(name: str, folder: str) -> Pybind11Extension:
    # No -march flag: the kernels pick their instruction set at run time, so one wheel serves every CPU.
    return Pybind11Extension(
        name,
        sorted(glob(f"csrc/{folder}/*.cpp")),
        depends=sorted(glob(f"csrc/{folder}/*.h")),
        cxx_std=17,
        extra_compile_args=["-O3", "-pthread"],
        extra_link_args=["-pthread"],
    )


setup(
    ext_modules=[
        extension("megatron_ext.data._indices", "indices"),
        extension("megatron_ext.kernels._cpu", "kernels"),
    ],
    cmdclass={"build_ext": build_ext},
)
