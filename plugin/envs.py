"""Every environment variable that Volley reads."""

import os
from typing import NamedTuple


class Choice(NamedTuple):
    """A variable with a fixed set of values. The first is the default."""

    name: str
    values: tuple[str, ...]

    def read(self) -> str:
        value = os.environ.get(self.name, "").strip().lower() or self.values[0]
        if value not in self.values:
            raise ValueError(
                f"{self.name}={os.environ[self.name]!r} is not a known value. "
                f"Set it to one of: {', '.join(self.values)}."
            )
        return value


VOLLEY_BACKEND = Choice("VOLLEY_BACKEND", ("auto", "ascend", "cuda", "cpu", "off"))
VOLLEY_CPU_ISA = Choice(
    "VOLLEY_CPU_ISA", ("auto", "amx", "avx512_amd", "avx512_vnni", "avx512", "avx2", "portable")
)
