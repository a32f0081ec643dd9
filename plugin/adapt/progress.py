"""A progress line with the time left."""

import math
import sys
import time


class Progress:
    """Redraws one line in a terminal. In a log, it adds a line every half minute."""

    def __init__(self, stage: str) -> None:
        self.stage, self.live, self.shown = stage, sys.stderr.isatty(), -math.inf

    def show(self, share: float, seconds_spent: float, detail: str) -> None:
        share = min(share, 1.0)
        if share < 1 and time.monotonic() - self.shown < (0.5 if self.live else 30):
            return
        self.shown = time.monotonic()
        minutes, seconds = divmod(round(seconds_spent * (1 - share) / max(share, 1e-9)), 60)
        line = f"{self.stage}: {share:.0%}, {detail}, {minutes}:{seconds:02} left"
        if self.live:
            line = f"\r{line}\033[K"
        print(line, end="" if self.live and share < 1 else "\n", file=sys.stderr, flush=True)
