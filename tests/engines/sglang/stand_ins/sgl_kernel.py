"""SGLang imports its kernels even on a CPU, for which no wheel has them. The tests call none."""

import functools


def _refuse(name, *_, **__):
    raise NotImplementedError(f"sgl_kernel.{name} needs a GPU")


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return functools.partial(_refuse, name)
