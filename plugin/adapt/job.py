"""One run of `volley adapt`, and the folder that lets it resume."""

import fcntl
import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

FORMAT = 1


@dataclass(frozen=True)
class Job:
    draft: str
    target: str
    data: Path
    out: Path
    minutes: float
    num_drafts: int
    max_tokens: int
    tensor_parallel_size: int = 1

    @property
    def work(self) -> Path:
        """Holds whatever an unfinished run needs. It goes once the checkpoint is whole."""
        return self.out / "unfinished"

    @property
    def collecting_budget(self) -> float:
        """In seconds. Training gets the rest, and whatever collecting does not use."""
        return 60 * self.minutes / 4

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Takes a folder that is new or holds this same job, and keeps other runs out of it."""
        self.check_folder()
        self.work.mkdir(parents=True, exist_ok=True)
        with (self.work / "job.json").open("a+") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ValueError(
                    f"Another volley adapt is working in {self.out}. Wait, or choose another --out."
                ) from None
            file.seek(0)
            if stored := file.read():
                self._check_same(json.loads(stored))
            else:
                file.write(json.dumps(self._identity()))
                file.flush()
            yield

    def check_folder(self) -> None:
        if (self.out / "config.json").exists():
            raise ValueError(f"{self.out} already holds a finished model. Choose another --out.")
        is_new = not self.out.exists() or (self.out.is_dir() and not any(self.out.iterdir()))
        if not is_new and not self.work.is_dir():
            raise ValueError(f"{self.out} is not an empty folder. Choose another --out.")

    def _identity(self) -> dict[str, object]:
        return {
            "format": FORMAT,
            "DRAFT": self.draft,
            "--target": self.target,
            "--data": "a file with SHA-256 " + hashlib.sha256(self.data.read_bytes()).hexdigest(),
            "--drafts": self.num_drafts,
            "--max-tokens": self.max_tokens,
        }

    def _check_same(self, stored: dict[str, object]) -> None:
        for name, value in self._identity().items():
            if stored.get(name) != value:
                raise ValueError(
                    f"{self.out} holds an unfinished run whose {name} was {stored.get(name)}. "
                    "Give the same to resume it, or choose another --out."
                )
