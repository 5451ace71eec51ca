"""Execute a `Job` in-process or through the launcher. `python -m` runs one worker."""

import gc
import os
import sys
from contextlib import suppress
from pathlib import Path

import torch.distributed as dist

from chronorec.embeddings.distributed.process_group import DistributedContext
from chronorec.evaluation.evaluator import NoEvaluationCasesError
from chronorec.events.errors import OperationalError, UserError, translate_resource_errors
from chronorec.events.storage.paths import SerializedPath
from chronorec.events.storage.records import Record, write_text
from chronorec.trainer.launch.launcher import LaunchOptions, RunStatus, WorkerExitCode, launch_workers
from chronorec.trainer.loop.training_loop import TrainingLoop
from chronorec.trainer.run.attempts import Attempt
from chronorec.trainer.run.checkpoints import CheckpointStore
from chronorec.trainer.run.directory import FINAL_FIT_DIRECTORY, Run, RunManifest
from chronorec.trainer.run.initialization import start_final_fit
from chronorec.trainer.run.schedule import Schedule, TrainResult
from chronorec.trainer.run_evaluation import EvaluateResult, EvaluationOptions, evaluate_run
from chronorec.trainer.tracking.mlflow_tracker import create_tracker


class Job(Record):
    """Training, evaluation or both, so that the two can share one launch of the workers."""

    run: SerializedPath
    train: bool = False
    final_fit: bool = False
    evaluation_options: EvaluationOptions | None = None


class JobResult(Record):
    trained: TrainResult | None = None
    evaluated: EvaluateResult | None = None
    user_error: str | None = None
    failure: str | None = None


def execute_job(job: Job, options: LaunchOptions) -> JobResult:
    run = Run.open(job.run)
    if options.processes_per_node * options.nodes == 1:
        return _run_job(job, run, DistributedContext.join_job(run.config.train.timeout))

    arguments = ["-m", __name__, job.model_dump_json()]
    result = JobResult.model_validate_json(
        launch_workers(options, arguments, lambda: _get_run_status(job, run, options))
    )
    if result.user_error or result.failure:
        raise UserError(result.user_error) if result.user_error else OperationalError(result.failure)
    return result


def _get_run_status(job: Job, run: Run, options: LaunchOptions) -> RunStatus:
    needs_final_fit = job.final_fit and run.dataset.manifest.has_held_out_events
    runs = [run, *([run.find_final_fit()] if needs_final_fit else [])]
    schedules = [
        Schedule(candidate_run, progress)
        for candidate_run in runs
        if candidate_run and (progress := CheckpointStore(candidate_run.directory).read_latest_state())
    ]
    step = sum(schedule.progress.step for schedule in schedules)
    if options.nodes == 1 or len(schedules) < len(runs) or not all(schedule.finished for schedule in schedules):
        return RunStatus(step, None)
    if options.resolved_node_rank == 0:
        create_tracker(run).close()
    train_result = schedules[0].build_result(options.world_size, "torchrec", schedules[0].progress.step)
    train_result = train_result.model_copy(
        update={"final_steps": schedules[1].progress.step if needs_final_fit else None}
    )
    return RunStatus(step, JobResult(trained=train_result).model_dump_json().encode())


def _run_job(job: Job, run: Run, ranks: DistributedContext) -> JobResult:
    train_result = None
    if job.train:
        attempt = Attempt(run.directory, ranks.run_on_rank_zero(lambda: Attempt.claim_next(run.directory).number, int))
        train_result = _train_run(run, attempt, ranks)
        if job.final_fit and (manifest := ranks.run_on_rank_zero(lambda: start_final_fit(run), RunManifest)):
            final_steps = _train_run(Run(run.directory / FINAL_FIT_DIRECTORY, manifest), attempt, ranks).steps
            train_result = train_result.model_copy(update={"final_steps": final_steps})
    if job.evaluation_options:
        # After training, a dataset without evaluation cases is not an error: the model is still usable.
        with suppress(*([NoEvaluationCasesError] if train_result else [])):
            return JobResult(trained=train_result, evaluated=evaluate_run(run, job.evaluation_options, ranks))
    return JobResult(trained=train_result)


def _train_run(run: Run, attempt: Attempt, ranks: DistributedContext) -> TrainResult:
    train_result = TrainingLoop(run, attempt, ranks).train_model()
    gc.collect()  # reference cycles, including TorchRec's, would keep these tables alive while the next are built
    return train_result


def _run_worker(job: Job, result_path: Path) -> int:
    ranks = DistributedContext()
    try:
        with translate_resource_errors():
            run = Run.open(job.run)
            try:
                ranks = DistributedContext.join_job(run.config.train.timeout)
            except dist.DistError:
                return WorkerExitCode.RENDEZVOUS_FAILED
            result = _run_job(job, run, ranks)
    except UserError as error:
        result = JobResult(user_error=str(error))
    except OperationalError as error:
        result = JobResult(failure=str(error))
    except KeyboardInterrupt:
        ranks.wait_for_all()  # the launcher kills all workers when one exits; rank 0 must first update MLflow
        return WorkerExitCode.STOPPED
    except RuntimeError:
        if not result_path.exists():
            raise
        return 0  # a collective failed because another rank exited, and that rank wrote the original error
    else:
        ranks.wait_for_all()  # no node may exit while another could still need it to resume
    write_text(result_path, result.model_dump_json())
    return 0


if __name__ == "__main__":
    exit_code: int = WorkerExitCode.STOPPED
    with suppress(KeyboardInterrupt):
        exit_code = _run_worker(Job.model_validate_json(sys.argv[1]), Path(sys.argv[2]))
    sys.stdout.flush()
    os._exit(exit_code)  # destroying a process group whose peers have exited can hang or abort
