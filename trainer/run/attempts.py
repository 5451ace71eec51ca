"""Lock-free fencing: each start of training is a numbered attempt, which supersedes all lower-numbered ones."""

import os
from dataclasses import dataclass
from typing import Self

from chronorec.events.errors import OperationalError
from chronorec.events.storage.paths import StoragePath, list_matching_paths
from chronorec.events.storage.records import create_exclusively


class AttemptSupersededError(OperationalError):
    """A newer attempt exists. The exception's argument is the run directory."""

    def __str__(self) -> str:
        return f"A newer job has taken over {self.args[0]}, so this one stops."


@dataclass(frozen=True)
class Attempt:
    run_directory: StoragePath
    number: int

    @classmethod
    def claim_next(cls, run_directory: StoragePath) -> Self:
        directory, job_id = run_directory / "attempts", os.environ.get("TORCHELASTIC_RUN_ID", "")
        directory.mkdir(exist_ok=True)
        while True:
            attempt_paths = list_matching_paths(directory, "[0-9]*")
            # A superseded job must not reclaim the run when its launcher restarts it.
            if int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)):
                job_ids = [path.read_text() for path in attempt_paths]
                if job_id in job_ids and job_id != job_ids[-1]:
                    raise AttemptSupersededError(run_directory)
            number = int(attempt_paths[-1].name) + 1 if attempt_paths else 1
            if create_exclusively(directory / f"{number:06}", job_id):
                return cls(run_directory, number)

    def check_current(self) -> None:
        if (self.run_directory / "attempts" / f"{self.number + 1:06}").exists():
            raise AttemptSupersededError(self.run_directory)
