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


class Limit(NamedTuple):
    """A variable that holds a whole number, where 0 means no limit."""

    name: str
    default: int

    def read(self) -> int:
        value = os.environ.get(self.name, "").strip() or str(self.default)
        if not value.isdecimal():
            raise ValueError(
                f"{self.name}={value!r} is not a whole number. Set it to one, or to 0."
            )
        return int(value)


VOLLEY_BACKEND = Choice("VOLLEY_BACKEND", ("auto", "vllm-ascend", "ascend", "cuda", "cpu", "off"))
VOLLEY_CPU_ISA = Choice(
    "VOLLEY_CPU_ISA", ("auto", "amx", "avx512_amd", "avx512_vnni", "avx512", "avx2", "portable")
)
VOLLEY_ALLOW_UNTESTED_VLLM = Choice("VOLLEY_ALLOW_UNTESTED_VLLM", ("0", "1"))
VOLLEY_MAX_ANSWERS = Limit("VOLLEY_MAX_ANSWERS", 4096)
VOLLEY_MAX_GRAMMAR_SECONDS = Limit("VOLLEY_MAX_GRAMMAR_SECONDS", 10)
LIMITS = VOLLEY_MAX_ANSWERS, VOLLEY_MAX_GRAMMAR_SECONDS
