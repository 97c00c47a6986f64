"""Gets two runs that can be compared out of the simulator, or says why it cannot."""

from contextlib import nullcontext
from math import prod

from lightning.pytorch.trainer.states import RunningStage

from shardtrain.dryrun import places
from shardtrain.dryrun.job import AnyJob, Job, TrainerJob, on_one_thread
from shardtrain.dryrun.numerics import free_memory
from shardtrain.dryrun.numerics.blame import failure
from shardtrain.dryrun.numerics.runs import Run
from shardtrain.dryrun.numerics.simulation import Divergence, SimulatedRunner
from shardtrain.dryrun.numerics.verdict import first_batch_without_a_number, judge
from shardtrain.dryrun.planning import plan_of
from shardtrain.dryrun.report import Stage, some
from shardtrain.dryrun.settings import Check
from shardtrain.errors import ShardingError
from shardtrain.plan.plan import Plan

_WORTH_THREADS = 2**20  # elements of a weight
TRY_PROCESSES = "The processes stage runs it for real: add it to check.stages."
SHRINK = (
    "Give check.shrink, overrides that make the model and its batches small for this stage, or"
    " pass dry_run a smaller model."
)


def check_numerics(
    job: TrainerJob, plan: Plan | None, check: Check, stage: Stage
) -> Divergence | None:
    """`plan` is the job's, if that is known already. Says if real processes must take over."""
    short = fit_to_machine(job, check.max_ranks, 2, stage)
    runner = SimulatedRunner(short, check.steps)
    try:
        free_memory.require(bytes_needed(plan := plan or plan_of(short)[1], short, check.steps))
        is_small = all(prod(p.layout.shape) < _WORTH_THREADS for p in plan.parameters)
        with on_one_thread() if is_small else nullcontext():
            return _simulate(runner, stage, may_hand_over="processes" not in check.stages)
    except free_memory.TooLarge as reason:
        stage.give_up(f"The job is too large for this machine: {reason}. {SHRINK}")
        return None
    finally:
        runner.close()


def fit_to_machine(job: AnyJob, limit: int, least_shards: int, stage: Stage) -> AnyJob:
    short = job.shortened(limit, least_shards)
    stage.facts["mesh"] = short.mesh.to_dict()
    if short.mesh != job.mesh:
        stage.notes.append(
            f"It ran on {short.mesh.size()} of the {job.mesh.size()} ranks: the data axes were"
            " shortened, and the other axes were kept."
        )
    return short


def bytes_needed(plan: Plan, job: Job, steps: int) -> int:
    """Two records, two models with optimizers, and a whole gradient per data rank."""
    sizes = [(prod(p.layout.shape) * p.dtype.itemsize, p.trainable) for p in plan.parameters]
    weights, trained = sum(n for n, _ in sizes), sum(n for n, trains in sizes if trains)
    return 5 * weights + (4 * steps + 6 + job.mesh.size("data")) * trained


def _simulate(runner: SimulatedRunner, stage: Stage, may_hand_over: bool) -> Divergence | None:
    """First with each rank's own batches. If the simulator fails at that, with one for all."""
    obstacle = divergence = None
    for shared in (False, True):
        runner.start(shared=shared)
        ours = runner.sharded()
        if isinstance(ours.error, ShardingError) and not runner.is_own_limit(ours.error):
            raise ours.error
        theirs = runner.reference(ours)
        error = theirs.error or ours.error
        if error is not None and _blame(error, runner, ours, theirs, stage):
            return None
        if may_hand_over and not shared:
            divergence = runner.divergence(theirs if theirs.error else ours)
        diverges = divergence is not None and divergence.certain
        made_up = runner.joiner.cropped or diverges
        if error is None and not (made_up and first_batch_without_a_number(theirs.record)):
            judge(runner, ours, theirs, stage)
            _describe_data(runner, obstacle, stage)
            _describe_lengths(runner, stage)
            _describe_guesses(runner, stage)
            return None if stage.problems else divergence
        if diverges:
            return divergence
        no_loss = "Cut to one shape, they give no finite loss."
        obstacle = places.described(error) if error else no_loss
    stage.give_up(f"The simulator cannot run this job. {obstacle} {TRY_PROCESSES}")
    return divergence


def _blame(error: Exception, runner: SimulatedRunner, ours: Run, theirs: Run, stage: Stage) -> bool:
    """Whether it is settled why a run failed."""
    if places.needs_gpu(error):
        stage.give_up(f"The job asks for a GPU by name. {places.described(error)}")
        return True
    if theirs.error is None:
        guessed = runner.joiner.cropped or "branch" in runner.guesses.values()
        if runner.is_own_limit(error) or (guessed and not runner.joiner.shared):
            return False
        words = failure(error, ours.module, ours.plan)
        stage.problems.append(f"The job runs unsharded, but sharded it fails{words}")
        return True
    for data_rank in range(1 if runner.joiner.shared else runner.job.mesh.size("data")):
        alone = runner.alone(data_rank).error
        if alone is None or places.raised_by_collective(alone):  # which may need the other ranks
            continue
        if type(alone) is type(error) or runner.is_own_limit(error):
            if isinstance(alone, ShardingError):
                raise alone
            stage.problems.append(
                f"The job fails even unsharded, on data rank {data_rank}. {places.described(alone)}"
            )
            return True
    return False


def _describe_data(runner: SimulatedRunner, obstacle: str | None, stage: Stage) -> None:
    joiner = runner.joiner
    weighed = "Each weighed its loss differently, so that their gradients still differed."
    if joiner.shared:
        stage.notes.append(f"All data ranks got rank 0's batches. {weighed}")
        stage.unchecked.append(
            f"Different batches on different ranks, which the simulator could not run. {obstacle}"
            f" {TRY_PROCESSES}"
        )
    elif joiner.alike:
        stage.notes.append(f"The data gave all data ranks equal tensors. {weighed}")
    elif any(source.staggered for source in runner.feed.sources.get(RunningStage.TRAINING, ())):
        stage.notes.append(
            "Here the loader gives every data rank the same batches, so rank r began at batch r."
        )
        stage.unchecked.append("That the real ranks get different data: here their loaders agree.")
    if joiner.cropped:
        stage.notes.append(
            "The ranks' batches differ in shape, so each tensor was cut to the smallest of them."
        )
        stage.unchecked.append(f"Batches of different shapes in one step. {TRY_PROCESSES}")


def _describe_lengths(runner: SimulatedRunner, stage: Stage) -> None:
    limit = runner.job.make_trainer_args().get("limit_train_batches")
    for running, sources in runner.feed.sources.items():
        for lengths in (source.lengths for source in sources if None not in source.lengths):
            if running == RunningStage.TRAINING and isinstance(limit, int):
                lengths = [min(length or 0, limit) for length in lengths]
            if len(set(lengths)) == 1:
                continue
            counts = some([str(length) for length in lengths], 16)
            if running == RunningStage.TRAINING:
                stage.problems.append(
                    f"The data ranks' training loaders have {counts} batches. Make them equal."
                )
            elif not runner.job.config.options.gather_for_eval:
                stage.unchecked.append(
                    f"The end of validation: the data ranks have {counts} batches, which needs"
                    " sharding.gather_for_eval or shardtrain.gathered."
                )


def _describe_guesses(runner: SimulatedRunner, stage: Stage) -> None:
    stage.facts["guesses"] = dict(runner.guesses)
    words = {
        "branch": "Ranks would take different branches at {}. All took the one for False.",
        "rank": "{} asks for the rank. All ranks ran the code of rank 0.",
        "number": "Ranks read different numbers at {}. All went on with rank 0's.",
    }
    for kind, text in words.items():
        if found := [place for place, its in runner.guesses.items() if its == kind]:
            stage.unchecked.append(f"{text.format(some(found, 8))} {TRY_PROCESSES}")
