"""The script by itself, on series of events."""

from hypothesis import given, settings
from hypothesis import strategies as st

from shardtrain.comm.lockstep import Lockstep

steps = st.lists(st.sampled_from("abc"), max_size=60)
seeded = settings(derandomize=True, max_examples=200, deadline=None)


def played(*series):
    """The lockstep, and a list to which it adds each event that it confirms from here on."""
    confirmed = []
    lockstep = Lockstep(lambda count, event: confirmed.append(event))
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
