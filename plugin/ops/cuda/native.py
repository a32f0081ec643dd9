"""Calls into the library that is built from `csrc/cuda/`."""

import ctypes
import struct
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import arguments


def _pack(field: Any) -> bytes:
    """Every field of the C structures takes eight bytes."""
    if isinstance(field, float):
        return struct.pack("d", field)
    return struct.pack("q", field.data_ptr() if isinstance(field, Tensor) else field or 0)


class Library:
    def __init__(self, path: str) -> None:
        self._library = ctypes.CDLL(path)
        self.batch_memcpy = partial(self._launch, arguments.batch_memcpy)
        self.lay_out_draft = partial(self._launch, arguments.lay_out_draft)
        self.verify = partial(self._launch, arguments.verify)

    def probe(self) -> None:
        """Raises unless the driver and the current device can run these kernels."""
        self._call("probe")

    def _launch(self, describe: Any, *args: Any, **kwargs: Any) -> None:
        fields = describe(*args, **kwargs)
        first = next(iter(fields.values()))
        stream = torch.cuda.current_stream(first.device).cuda_stream if first.is_cuda else None
        job = b"".join(map(_pack, fields.values()))
        with torch.cuda.device_of(first):
            self._call(describe.__name__, job, ctypes.c_void_p(stream))

    def _call(self, name: str, *args: object) -> None:
        function = getattr(self._library, f"volley_{name}")
        function.restype = ctypes.c_char_p
        if error := function(*args):
            raise RuntimeError(f"{name}: {error.decode()}")
