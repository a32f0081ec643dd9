"""Says which patches fit the installed vLLM, whatever its version. It applies none.

python -m vllm_volley.patch
"""

import os
import sys
from importlib.metadata import version

from . import ledger


def main() -> int:
    os.environ["VOLLEY_BACKEND"] = "off"
    print(f"vLLM {version('vllm')}")
    misfits = 0
    for patch in ledger.PATCHES:
        try:
            ledger.find(patch)
            print(f"fits  {patch.name}")
        except RuntimeError as error:
            print(f"FAIL  {error} It can go when: {patch.remove_when}")
            misfits += 1
    return int(misfits > 0)


if __name__ == "__main__":
    sys.exit(main())
