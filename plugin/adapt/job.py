"""One run of `volley adapt`, and the folder that lets it resume."""

import fcntl
import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from ..conversations import Contents

FORMAT = 1
# The share of --minutes in which answers may be collected. More gives more examples, and less
# time to learn them. A sequential drafter learns each one much sooner.
COLLECTING_SHARE, SEQUENTIAL_SHARE = 0.25, 0.7
# What the training state depends on, but the target's answers do not.
TRAINING_ONLY = "DRAFT", "--drafts", "--sequential"
# A job.json with no "reader" was left by Volley 0.1.0, which knew only these formats and fields.
READER = 2
FIRST_FORMATS = {"text", "json"}
FIRST_FIELDS = {
    *("prompt", "question", "instruction", "input", "text", "messages", "conversations"),
    *("completion", "response", "output", "answer", "role", "from", "content", "value"),
}


class Job(NamedTuple):
    draft: str
    target: str
    data: Path
    out: Path
    minutes: float
    num_drafts: int
    max_tokens: int
    engine_flags: Sequence[str] = ()
    # What those flags say about the target's files and context, by vLLM's argument names.
    target_settings: Mapping[str, Any] = {}
    is_sequential: bool = False

    @property
    def work(self) -> Path:
        """Holds whatever an unfinished run needs. It goes once the checkpoint is whole."""
        return self.out / "unfinished"

    @property
    def answers_file(self) -> Path:
        """A line for each answer: [the prompt's number, its tokens, the seconds spent so far]."""
        return self.work / "answers.jsonl"

    @property
    def begun_file(self) -> Path:
        """The answers that were in progress when collecting stopped."""
        return self.work / "begun.json"

    @property
    def training_file(self) -> Path:
        return self.work / "training.pt"

    @property
    def has_progress(self) -> bool:
        files = self.answers_file, self.begun_file, self.training_file
        return any(file.is_file() and file.stat().st_size for file in files)

    @property
    def collecting_budget(self) -> float:
        """In seconds. Training gets the rest, and whatever collecting does not use."""
        return 60 * self.minutes * (SEQUENTIAL_SHARE if self.is_sequential else COLLECTING_SHARE)

    @contextmanager
    def claimed(self, data: Contents) -> Iterator[None]:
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
            identity, stored = self._identity(), None
            with suppress(ValueError):  # It is new, or a full disk cut it short.
                stored = json.loads(file.read())
            if stored and self.has_progress:
                self._check_same(stored, identity)
                if "reader" not in stored:
                    self._drop_answers_to_misread_prompts(data)
            if stored != identity | {"reader": READER}:
                file.truncate(0)
                file.write(json.dumps(identity | {"reader": READER}))
                file.flush()
            yield

    def check_folder(self) -> None:
        if (self.out / "config.json").exists():
            raise ValueError(f"{self.out} already holds a finished model. Choose another --out.")
        is_new = not self.out.exists() or (self.out.is_dir() and not any(self.out.iterdir()))
        if not is_new and not self.work.is_dir():
            raise ValueError(f"{self.out} is not an empty folder. Choose another --out.")

    def _identity(self) -> dict[str, object]:
        with self.data.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        return {
            "format": FORMAT,
            "DRAFT": self.draft,
            "--target": self.target,
            "--data": f"a file with SHA-256 {digest}",
            "--drafts": self.num_drafts,
            "--sequential": "given" if self.is_sequential else None,
            "--max-tokens": self.max_tokens,
            "--revision": self.target_settings.get("revision"),
            "--tokenizer": self.target_settings.get("tokenizer"),
            "--tokenizer-revision": self.target_settings.get("tokenizer_revision"),
        }

    def _check_same(self, stored: dict[str, object], identity: dict[str, object]) -> None:
        for name, value in identity.items():
            matters = name not in TRAINING_ONLY or self.training_file.exists()
            if matters and stored.get(name) != value:
                raise ValueError(
                    f"{self.out} holds an unfinished run whose {name} was "
                    f"{stored.get(name) or 'not given'}. Give the same to resume it, or choose "
                    "another --out."
                )

    def _drop_answers_to_misread_prompts(self, data: Contents) -> None:
        """Answers are stored by the prompt's number, so they would be paired with other prompts."""
        is_read_alike = data.format in FIRST_FORMATS and data.fields <= FIRST_FIELDS
        if self.answers_file.exists() and not is_read_alike:
            print(f"An earlier Volley misread {self.data}, so its answers are collected again.")
            self.answers_file.unlink()
