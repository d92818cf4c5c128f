"""Puts Python functions at the compiled executors' seams. They are called on the executors' own threads."""

import ctypes
import os

from ucm import _native


class _Seams(ctypes.Structure):
    _fields_ = [(name, ctypes.c_void_p) for name in ("read", "write", "is_sound", "before_copy")]


class _Part(ctypes.Structure):
    _fields_ = [("address", ctypes.c_void_p), ("size_bytes", ctypes.c_size_t)]


_TRANSFER = ctypes.CFUNCTYPE(
    ctypes.c_ssize_t, ctypes.c_int, ctypes.POINTER(_Part), ctypes.c_int, ctypes.c_long, use_errno=True
)
_SEAMS = _Seams.in_dll(ctypes.CDLL(_native.__file__), "ucm_seams")
_KEPT = []  # a thread may still be inside one after its test


def _put(patch, name, callback):
    _KEPT.append(callback)
    patch.setattr(_SEAMS, name, ctypes.cast(callback, ctypes.c_void_p).value)


def replace_io(patch, read=os.preadv, write=os.pwritev):
    """Each takes a descriptor, a list of buffers and an offset, and may raise OSError."""

    def wrapped(function):
        def call(descriptor, parts, count, offset):
            buffers = [(ctypes.c_char * part.size_bytes).from_address(part.address) for part in parts[:count]]
            try:
                return function(descriptor, buffers, offset)
            except OSError as error:
                ctypes.set_errno(error.errno)
                return -1

        return _TRANSFER(call)

    _put(patch, "read", wrapped(read))
    _put(patch, "write", wrapped(write))


def before_copies(patch, hook):
    """It gets whether the copy goes to pages."""
    _put(patch, "before_copy", ctypes.CFUNCTYPE(None, ctypes.c_bool)(hook))


def pass_all_cells(patch):
    _put(patch, "is_sound", ctypes.CFUNCTYPE(ctypes.c_bool)(lambda: True))


def path_of(descriptor):
    return os.readlink(f"/proc/self/fd/{descriptor}").removesuffix(" (deleted)")


def address_of(buffer):
    return ctypes.addressof(buffer)
