"""Training progress on stderr: a progress bar on a terminal, otherwise periodic log lines."""

import sys
import time

from tqdm import tqdm

from chronorec.trainer.run.checkpoints import TrainingState

_LOG_INTERVAL_SECONDS = 10
_COUNTER_FORMAT = "step {n:,}/{total:,}{postfix}, {remaining} left"


class ProgressDisplay:
    def __init__(self, steps_per_epoch: int, enabled: bool) -> None:
        self.steps_per_epoch, self.enabled = steps_per_epoch, enabled
        self.first_step, self.start_time, self.last_log_time = -1, 0.0, 0.0
        self.bar: tqdm | None = None

    def update_progress(self, progress: TrainingState, last_step: int, may_continue: bool) -> None:
        """Show `progress` out of `last_step`. `may_continue` means that a validation gain can extend the run."""
        if self.first_step < 0:
            self.first_step, self.start_time, self.last_log_time = progress.step - 1, time.monotonic(), time.monotonic()
        counter_format = _COUNTER_FORMAT + may_continue * " or more"
        status = (
            f"epoch {progress.step / self.steps_per_epoch:.1f}, loss {progress.loss:.3f}, "
            f"{progress.targets / progress.seconds:,.0f} targets/s"
        )
        if self.enabled and sys.stderr.isatty():
            if self.bar is None:
                self.bar = tqdm(total=last_step, initial=self.first_step, smoothing=0, leave=False, delay=0.1)
            self.bar.total, self.bar.bar_format = last_step, "{bar:10} " + counter_format
            self.bar.set_postfix_str(status, refresh=False)
            self.bar.update(progress.step - self.bar.n)
        elif (now := time.monotonic()) - self.last_log_time >= _LOG_INTERVAL_SECONDS:
            self.last_log_time = now
            remaining_seconds = (
                (now - self.start_time) / (progress.step - self.first_step) * (last_step - progress.step)
            )
            self.print_message(
                counter_format.format(
                    n=progress.step,
                    total=last_step,
                    postfix=f", {status}",
                    remaining=tqdm.format_interval(remaining_seconds),
                )
            )

    def print_message(self, message: str) -> None:
        if self.enabled:
            tqdm.write(message, file=sys.stderr)

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()
