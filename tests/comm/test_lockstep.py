"""The script by itself, on series of events."""

import threading
from concurrent.futures import ThreadPoolExecutor

from hypothesis import given, settings
from hypothesis import strategies as st

from shardtrain.comm.lockstep import Lockstep
from shardtrain.comm.tags import Request

steps = st.lists(st.sampled_from("abc"), max_size=60)
seeded = settings(derandomize=True, max_examples=200, deadline=None)


class Agreeing(list):
    """Other ranks that do as this one does. It lists the events that are put to the vote."""

    def goes_ahead(self, scripted):
        return True

    def vote(self, own):
        self.append(own[0])
        return [own]


def played(*series):
    """The lockstep, and a list to which it adds each event that it confirms from here on."""
    lockstep = Lockstep(confirmed := Agreeing())
    for step in series:
        play(lockstep, step)
    confirmed.clear()
    return lockstep, confirmed


def play(lockstep, step):
    lockstep.begin("step")
    for event in step:
        lockstep.step(event)


@seeded
@given(st.lists(steps, max_size=3), steps)
def test_a_step_that_repeats_is_soon_free_whatever_came_before(before, step):
    lockstep, confirmed = played(*before, step, step, step)
    play(lockstep, step)
    assert confirmed == []


@seeded
@given(st.lists(steps, max_size=4))
def test_after_any_history_at_most_one_event_goes_ahead_unasked(history):
    unasked = []
    for event in ("a", "b", "c", "step"):
        lockstep, confirmed = played(*history)
        lockstep.step(event)
        unasked += [event] * (not confirmed)
    assert len(unasked) <= 1


class Parted(Exception):
    pass


class Thread:
    """One of several ranks. It goes ahead on a scripted request, and votes on anything else."""

    def __init__(self, ballots, ranks):
        self.ballots, self.ranks, self.served = ballots, ranks, []
        self.lockstep = Lockstep(self)

    def goes_ahead(self, scripted):
        if goes := isinstance(scripted, Request):
            self.cast(None)
        return goes

    def cast(self, vote):
        with self.ballots.changed:
            votes = self.ballots.setdefault(self.lockstep.count, [])
            votes.append(vote)
            self.ballots.changed.notify_all()
        return votes

    def vote(self, own):
        votes = self.cast(own)
        with self.ballots.changed:
            assert self.ballots.changed.wait_for(
                lambda: None in votes or len(votes) == self.ranks, 60
            )
        return None if None in votes else set(votes)

    def serve(self, request):
        self.served.append(request)
        return True

    def fail(self):
        raise Parted

    def run(self, steps):
        """Returns every event that this rank has taken part in."""
        events = self.served
        for step in steps:
            for name in step:
                request = Request("entering", name, 1) if name.islower() else name
                self.lockstep.step(request, (ord(name),))
                events.append(request)
        return events


class Ballots(dict):
    def __init__(self):
        self.changed = threading.Condition()


def run_together(*series):
    ballots = Ballots()
    with ThreadPoolExecutor(len(series)) as pool:
        return [pool.submit(Thread(ballots, len(series)).run, own) for own in series]


passes = st.text("abcd", max_size=5).map(lambda units: units + "E")


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.tuples(passes, passes, passes), min_size=1, max_size=5))
def test_whatever_ranks_request_all_take_part_in_one_series(steps):
    first, *others = [rank.result() for rank in run_together(*zip(*steps, strict=True))]
    assert others == [first] * 2 and first.count("E") == len(steps)


def test_the_earliest_unit_goes_first_so_that_shared_ones_run_once():
    events = run_together(["acdE"], ["bdE"])[0].result()
    assert [getattr(event, "unit", event) for event in events] == list("abcdE")


def test_an_event_that_nobody_can_serve_fails_on_every_rank():
    assert [type(rank.exception()) for rank in run_together(["aE"], ["bF"])] == [Parted] * 2
