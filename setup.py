"""Builds the one compiled module. Everything else is in pyproject.toml."""

from glob import glob

from setuptools import Extension, setup

setup(
    ext_modules=[
        Extension(
            "ucm._native",
            sources=sorted(glob("ucm/native/*.c")),
            depends=["ucm/native/native.h"],
            extra_compile_args=["-O3", "-std=c11", "-ffp-contract=fast", "-Wall", "-Wextra", "-fvisibility=hidden"],
            define_macros=[("Py_LIMITED_API", "0x030B0000")],
            py_limited_api=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
