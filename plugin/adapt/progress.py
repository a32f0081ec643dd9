"""A progress line for a stage that ends with its work or its time, whichever is first."""

import sys

from tqdm import tqdm

# Seconds between redraws. A log keeps every one, so it gets fewer.
IN_TERMINAL, IN_LOG = 0.5, 30


class Progress(tqdm):
    def __init__(self, stage: str, share_done: float = 0) -> None:
        super().__init__(
            desc=stage,
            total=1,
            initial=min(share_done, 1),
            miniters=0,
            mininterval=IN_TERMINAL if sys.stderr.isatty() else IN_LOG,
            bar_format="{desc}: {percentage:.0f}%{postfix}, {remaining} left",
        )

    def show(self, share_done: float, detail: str) -> None:
        self.set_postfix_str(detail, refresh=False)
        self.update(min(share_done, 1) - self.n)
