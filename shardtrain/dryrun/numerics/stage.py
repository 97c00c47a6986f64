"""Gets two runs that can be compared out of the simulator, or says why it cannot."""

from dataclasses import asdict
from math import prod

from lightning.pytorch.trainer.states import RunningStage

from shardtrain.dryrun import places
from shardtrain.dryrun.job import Job
from shardtrain.dryrun.numerics import room
from shardtrain.dryrun.numerics.blame import rules_near
from shardtrain.dryrun.numerics.runs import Bench, Run
from shardtrain.dryrun.numerics.simulation import Simulation
from shardtrain.dryrun.numerics.verdict import first_batch_without_a_number, judge
from shardtrain.dryrun.planning import plan_of
from shardtrain.dryrun.report import Stage, some
from shardtrain.dryrun.settings import Check
from shardtrain.errors import ShardingError
from shardtrain.plan.plan import Plan

TRY_PROCESSES = "The processes stage runs it for real: add it to check.stages."
SHRINK = (
    "Give check.shrink, overrides that make the model and its batches small for this stage, or"
    " pass dry_run a smaller model."
)


def check_numerics(job: Job, plan: Plan | None, check: Check, stage: Stage) -> None:
    """`plan` is the job's, if that is known already."""
    short = fit_to_machine(job, check.max_ranks, 2, stage)
    bench = Simulation(short, check.steps)
    try:
        room.require(bytes_needed(plan or plan_of(short)[1], short, check.steps))
        _climb(bench, stage)
    except room.TooLarge as reason:
        stage.give_up(f"The job is too large for this machine: {reason}. {SHRINK}")
    finally:
        bench.feed.close()


def fit_to_machine(job: Job, limit: int, least_shards: int, stage: Stage) -> Job:
    short = job.shortened(limit, least_shards)
    stage.facts["mesh"] = asdict(short.mesh)
    if short.mesh != job.mesh:
        stage.notes.append(
            f"It ran on {short.mesh.size()} of the {job.mesh.size()} ranks: the data axes were"
            " shortened, and the tensor axis was kept."
        )
    return short


def bytes_needed(plan: Plan, job: Job, steps: int) -> int:
    """Two records, two models with optimizers, and a whole gradient per data rank."""
    sizes = [(prod(p.layout.shape) * p.dtype.itemsize, p.trainable) for p in plan.parameters]
    weights, trained = sum(n for n, _ in sizes), sum(n for n, trains in sizes if trains)
    return 5 * weights + (4 * steps + 6 + job.mesh.size("data")) * trained


def _climb(bench: Simulation, stage: Stage) -> None:
    """First with each rank's own batches. If the simulator fails at that, with one for all."""
    obstacle = None
    for shared in (False, True):
        bench.start(shared=shared)
        ours = bench.sharded()
        if isinstance(ours.error, ShardingError) and not bench.is_own_limit(ours.error):
            raise ours.error
        theirs = bench.reference(ours)
        error = theirs.error or ours.error
        spoilt = bench.server.cropped and first_batch_without_a_number(theirs.record)
        if error is None and not spoilt:
            judge(bench, ours, theirs, stage)
            _describe_data(bench, obstacle, stage)
            _describe_guesses(bench, stage)
            return
        if error is not None and _blame(error, bench, ours, theirs, stage):
            return
        obstacle = (
            places.described(error) if error else "Cut to one shape, they give no finite loss."
        )
    stage.give_up(f"The simulator cannot run this job. {obstacle} {TRY_PROCESSES}")


def _blame(error: Exception, bench: Simulation, ours: Run, theirs: Run, stage: Stage) -> bool:
    """Whether it is settled why a run failed."""
    if places.needs_gpu(error):
        stage.give_up(f"The job asks for a GPU by name. {places.described(error)}")
        return True
    if theirs.error is None:
        guessed = bench.server.cropped or "branch" in bench.guesses.values()
        if bench.is_own_limit(error) or (guessed and not bench.server.shared):
            return False
        stage.problems.append(sharded_failure(ours))
        return True
    for data_rank in range(1 if bench.server.shared else bench.job.mesh.size("data")):
        alone = bench.alone(data_rank).error
        if alone is None or places.raised_by_collective(alone):  # which may need the other ranks
            continue
        if type(alone) is type(error) or bench.is_own_limit(error):
            if isinstance(alone, ShardingError):
                raise alone
            stage.problems.append(
                f"The job fails even unsharded, on data rank {data_rank}. {places.described(alone)}"
            )
            return True
    return False


def sharded_failure(run: Run) -> str:
    assert run.error is not None
    name = places.failing_module(run.error, run.module) if run.module is not None else None
    rules = rules_near(name, run.plan) if run.plan else ""
    where = f" in {name}" if name else ""
    return (
        f"The job runs unsharded, but sharded it fails{where}. {places.described(run.error)}{rules}"
    )


def _describe_data(bench: Simulation, obstacle: str | None, stage: Stage) -> None:
    server = bench.server
    weighed = "Each weighed its loss differently, so that their gradients still differed."
    if server.shared:
        stage.notes.append(f"All data ranks got rank 0's batches. {weighed}")
        stage.unchecked.append(
            f"Different batches on different ranks, which the simulator could not run. {obstacle}"
            f" {TRY_PROCESSES}"
        )
    elif server.alike:
        stage.notes.append(f"The data gave all data ranks equal tensors. {weighed}")
    elif any(source.staggered for source in bench.feed.sources.get(RunningStage.TRAINING, ())):
        stage.notes.append(
            "Here the loader gives every data rank the same batches, so rank r began at batch r."
        )
        stage.unchecked.append("That the real ranks get different data: here their loaders agree.")
    if server.cropped:
        stage.notes.append(
            "The ranks' batches differ in shape, so each tensor was cut to the smallest of them."
        )
        stage.unchecked.append(f"Batches of different shapes in one step. {TRY_PROCESSES}")
    describe_lengths(bench, stage)


def describe_lengths(bench: Bench, stage: Stage) -> None:
    limit = bench.job.make_trainer_args().get("limit_train_batches")
    for running, sources in bench.feed.sources.items():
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
            elif not bench.job.config.options.gather_for_eval:
                stage.unchecked.append(
                    f"The end of validation: the data ranks have {counts} batches, which needs"
                    " sharding.gather_for_eval or shardtrain.gathered."
                )


def _describe_guesses(bench: Simulation, stage: Stage) -> None:
    stage.facts["guesses"] = dict(bench.guesses)
    words = {
        "branch": "Ranks would take different branches at {}. All took the one for False.",
        "rank": "{} asks for the rank. All ranks ran the code of rank 0.",
        "number": "Ranks read different numbers at {}. All went on with rank 0's.",
    }
    for kind, text in words.items():
        if found := [place for place, its in bench.guesses.items() if its == kind]:
            stage.unchecked.append(f"{text.format(some(found, 8))} {TRY_PROCESSES}")
