"""Builds the compiled modules. Everything else is in pyproject.toml."""

from glob import glob

from setuptools import Extension, setup

setup(
    ext_modules=[
        Extension(
            f"{package.replace('/', '.')}._native",
            sources=sorted(glob(f"{package}/native/*.c")),
            depends=sorted(glob(f"{package}/native/*.h")),
            extra_compile_args=["-O3", "-std=c11", "-ffp-contract=fast", "-Wall", "-Wextra", "-fvisibility=hidden"],
            define_macros=[("Py_LIMITED_API", "0x030B0000")],
            libraries=["dl", "m", "pthread"],
            py_limited_api=True,
        )
        for package in ("ucm", "ucm/speculation")
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
