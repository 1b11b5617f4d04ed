"""The position under any sequence of calls, against a model, and with several iterators or a Ctrl-C."""

import contextlib
import inspect
import itertools
import pickle
import sys
import warnings

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule
from support.common import ids, listed

import feedline
from feedline.loading.position import LONGEST_PEEK

pytestmark = pytest.mark.filterwarnings("ignore:.*was left unfinished")

SAMPLES, BATCH, STEPS = 30, 4, 8


def fresh(**options):
    return ids(SAMPLES, BATCH, True, **options)


def batch_at(epoch, step):
    """From a loader that is used for nothing else."""
    loader = fresh()
    loader.set_epoch(epoch)
    return list(loader.batch_sampler)[step]


def steps_in(state):
    return state["epoch"], -(-state["position"] // BATCH)


def first_after(state):
    loader = fresh()
    loader.load_state_dict(state)
    return next(iter(loader)).tolist()


class Script(RuleBasedStateMachine):
    """The model counts whole steps, and follows the rules in docs/reference/guarantees.md."""

    def __init__(self):
        super().__init__()
        self.loader, self.held, self.states = fresh(), [], []
        self.loop = self.at = None  # The loop's iterator, and the (epoch, step) that it takes next once it has begun.
        self.done = self.start = (0, 0)  # What the state says, and where a new pass begins.
        self.loaded, self.is_set, self.was_set_in_loop, self.is_last, self.taken = None, False, False, False, 0
        self.was_sought = False

    def begin(self):
        self.is_set = False
        return self.start

    @rule(is_for_loop=st.booleans())
    def iterate(self, is_for_loop):
        """This breaks out of the loop before, if there was one."""
        self.held.clear()
        self.loop = (batch for batch in self.loader) if is_for_loop else iter(self.loader)
        self.at, self.is_for_loop = None, is_for_loop

    @precondition(lambda self: self.loop is not None)
    @rule(count=st.integers(1, STEPS))
    def take(self, count):
        for _ in range(count):
            if self.loop is not None:
                self.take_one()
                self.the_state_counts_what_the_loop_received()

    def take_one(self):
        if self.at is None:
            self.at, self.taken = self.begin(), 0
            self.was_set_in_loop = self.is_last = self.was_sought = False
        if self.was_sought and not self.is_last:
            if self.sought[0] == self.at[0]:
                self.at, self.was_sought = self.sought, False
            else:
                self.is_last = True
        epoch, step = self.at
        batch = next(self.loop, None)
        if self.is_last or step == STEPS:
            assert batch is None
            if not self.is_last:
                self.finish(epoch)
            if not self.was_sought:
                self.loaded = None
            self.leave()
            return
        assert batch.tolist() == batch_at(epoch, step)
        self.done = self.at = epoch, step + 1
        self.taken += 1
        if step + 1 == STEPS:
            self.finish(epoch)

    def finish(self, epoch):
        self.done, self.is_last = (epoch, STEPS), True
        if not self.was_set_in_loop:
            self.start = epoch + 1, 0
        if self.taken > 1:
            self.loaded = None

    @rule()
    def leave(self):
        self.held.clear()
        self.loop = self.at = None

    @precondition(lambda self: self.at is not None)
    @rule(count=st.integers(1, STEPS), holds=st.booleans())
    def peek(self, count, holds):
        epoch, step = self.start
        if step + count >= STEPS:
            return  # A pass that finishes its epoch is no peek.
        is_sure = self.is_for_loop and not self.was_set_in_loop
        if count > LONGEST_PEEK and (holds or not is_sure):
            return  # This may be a new loop.
        self.begin()
        batches = iter(self.loader)
        assert listed(list(itertools.islice(batches, count))) == [batch_at(epoch, step + k) for k in range(count)]
        # In a loop that calls `next`, one that is held and ahead is no peek.
        if holds and (is_sure or epoch != self.done[0] or step + count <= self.done[1]):
            self.held.append(batches)

    @rule(epoch=st.integers(0, 3))
    def set_epoch(self, epoch):
        self.held.clear()
        self.loader.set_epoch(epoch)
        if self.loaded is not None and self.loaded[0] != epoch:
            self.loaded = None
        self.done = self.start = self.loaded or (epoch, 0)
        self.is_set = self.was_set_in_loop = True

    @rule(count=st.integers(1, 2 * STEPS))
    def skip(self, count):
        self.loader.skip(count)
        later, step = divmod(self.done[1] + count - 1, STEPS)
        self.seek(self.done[0] + later, step + 1)

    @rule()
    def save(self):
        self.states.append(self.loader.state_dict())
        epoch, step = divmod(self.done[0] * STEPS + self.done[1], STEPS)
        assert first_after(self.states[-1]) == batch_at(epoch, step)

    @precondition(lambda self: self.states)
    @rule(data=st.data())
    def load(self, data):
        state = data.draw(st.sampled_from(self.states))
        self.loader.load_state_dict(state)
        self.seek(*steps_in(state))

    def seek(self, epoch, step):
        moves_on = step == STEPS and not (self.is_set and self.start[0] == epoch)
        self.done = self.loaded = self.sought = epoch, step
        self.start, self.was_sought = (epoch + 1, 0) if moves_on else (epoch, step), True

    @invariant()
    def the_state_counts_what_the_loop_received(self):
        assert steps_in(self.loader.state_dict()) == self.done
        assert self.loader.epoch == self.done[0]


TestScript = Script.TestCase
TestScript.settings = settings(max_examples=150, stateful_step_count=30)


@pytest.mark.parametrize("holds", [False, True])
@pytest.mark.parametrize("count", [1, 2, LONGEST_PEEK])
@pytest.mark.parametrize("step", [1, 2, 6, STEPS, STEPS + 5])
def test_a_state_saved_after_a_peek_resumes_with_what_the_unbroken_run_takes_next(step, count, holds):
    loader, seen = fresh(), []
    for _ in range(2):
        for batch in loader:
            seen.append(batch.tolist())
            if len(seen) == step:
                peek = iter(loader)
                list(itertools.islice(peek, count))
                peek = peek if holds else None
                states = [loader.state_dict(), pickle.loads(pickle.dumps(loader)).state_dict()]
    assert [first_after(state) for state in states] == [seen[step]] * 2


@pytest.mark.parametrize("count", [LONGEST_PEEK + 1, STEPS - 1, None])
def test_a_long_look_at_the_data_inside_the_loop_leaves_the_state_alone_once_it_is_dropped(count):
    loader = fresh()
    for step, _ in enumerate(loader, 1):
        if step < STEPS:
            list(itertools.islice(loader, count))
        assert steps_in(loader.state_dict()) == (0, step)


@pytest.mark.parametrize(("taken", "epoch"), [(1, None), (LONGEST_PEEK, None), (7, None), (7, 1), (STEPS, None)])
def test_a_state_saved_after_a_break_is_the_loops_although_an_older_iterator_is_held(taken, epoch):
    loader = fresh()
    older = iter(loader)
    list(itertools.islice(older, taken))
    if epoch is not None:
        loader.set_epoch(epoch)
    list(itertools.islice(loader, 6))
    assert steps_in(loader.state_dict()) == (epoch or taken // STEPS, 6)


def test_a_peek_that_is_held_from_before_the_loop_does_not_hold_the_state_back():
    loader = fresh()
    preview = iter(loader)
    next(preview)
    for epoch in range(2):
        for step, _ in enumerate(loader, 1):
            assert steps_in(loader.state_dict()) == (epoch, step)
        assert steps_in(loader.state_dict()) == (epoch, STEPS)


@pytest.mark.parametrize("taken", [1, 5, 7, STEPS])
def test_a_for_loop_counts_from_its_first_batch_although_an_older_iterator_is_held(taken):
    loader = fresh()
    warm_up = iter(loader)
    list(itertools.islice(warm_up, taken))
    assert [steps_in(loader.state_dict())[1] for _ in loader] == list(range(1, STEPS + 1))


@pytest.mark.parametrize(("taken", "stop"), [(1, 2), (1, 4), (5, 6), (7, 5)])
def test_a_for_loop_that_is_interrupted_counts_although_an_older_iterator_is_held(taken, stop):
    loader = fresh()
    warm_up = iter(loader)
    list(itertools.islice(warm_up, taken))
    for step, _ in enumerate(loader, 1):
        if step == stop:
            break
    assert steps_in(loader.state_dict()) == (0, stop)


def test_a_second_iterator_read_by_next_becomes_the_loop_once_it_is_too_long_for_a_peek():
    loader = fresh()
    abandoned, batches = iter(loader), iter(loader)
    list(itertools.islice(abandoned, 7))
    steps = [(next(batches), steps_in(loader.state_dict())[1])[1] for _ in range(STEPS)]
    assert steps == [7] * LONGEST_PEEK + list(range(LONGEST_PEEK + 1, STEPS + 1))


def test_a_for_statement_is_recognised_whatever_the_length_of_its_body():
    loader, states = fresh(), []
    body = "".join(f"    x = {number}\n" for number in range(400))
    exec(
        f"for _ in loader:\n{body}    list(itertools.islice(loader, 6)); states.append(loader.state_dict())",
        globals() | locals(),
    )
    assert [steps_in(state) for state in states] == [(0, step) for step in range(1, STEPS + 1)]


def test_an_abandoned_iterator_that_is_held_counts_for_one_epoch_at_most():
    loader = fresh()
    abandoned = (batch for batch in loader)
    list(itertools.islice(abandoned, 7))
    list(loader), list(loader)
    assert steps_in(loader.state_dict()) == (1, STEPS)


def test_peeks_inside_the_loop_are_not_taken_for_restarts():
    loader = fresh()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert len({str(next(iter(loader))) for _ in itertools.islice(loader, STEPS - 1)}) == 1


def test_an_iterator_that_is_read_now_and_then_beside_the_loop_never_counts():
    loader = fresh()
    batches, beside = iter(loader), iter(loader)
    next(batches)
    for step in range(2, STEPS):
        next(batches), next(beside)
        assert steps_in(loader.state_dict()) == (0, step)


def test_an_iterator_that_raised_does_not_hold_the_state_back():
    class FailsOnce:
        bad = 13

        def __len__(self):
            return SAMPLES

        def __getitem__(self, index):
            return 1 // (index != self.bad)

    loader = feedline.Loader(FailsOnce(), BATCH, num_workers=0)
    failed = iter(loader)
    with pytest.raises(feedline.SampleError):
        list(failed)
    loader.dataset.bad = None
    assert [steps_in(loader.state_dict())[1] for _ in loader] == list(range(1, STEPS + 1))


@contextlib.contextmanager
def ctrl_c_at(moment):
    """Interrupt at one of the calls that Feedline's loading and queue code makes, where Python handles signals."""
    calls = itertools.count()

    def interrupt(frame, event, argument):
        is_ours = frame.f_globals.get("__name__", "").startswith(("feedline.loading", "feedline.runtime.batch_queue"))
        # Python cannot raise from a finaliser, and a dropped generator runs as one.
        is_finaliser = frame.f_code.co_name in ("__del__", "close") or frame.f_code.co_flags & inspect.CO_GENERATOR
        if event in ("call", "c_return") and is_ours and not is_finaliser and next(calls) == moment:
            raise KeyboardInterrupt

    sys.setprofile(interrupt)
    try:
        yield
    finally:
        sys.setprofile(None)


@pytest.mark.parametrize("step", [0, 3, STEPS - 1])
def test_a_ctrl_c_at_any_moment_leaves_the_batch_uncounted_and_still_to_come(step):
    for moment in itertools.count():
        loader = fresh()
        batches = iter(loader)
        list(itertools.islice(batches, step))
        try:
            with ctrl_c_at(moment):
                next(batches)
        except KeyboardInterrupt:
            assert steps_in(loader.state_dict()) == (0, step)
            assert next(batches).tolist() == batch_at(0, step)
        else:
            break
    assert moment > 10


def test_a_ctrl_c_while_the_workers_stop_leaves_the_last_batch_uncounted(monkeypatch):
    from feedline.runtime.processes.pool import Processes

    def close_and_interrupt(engine, close=Processes.close):
        close(engine)
        raise KeyboardInterrupt

    monkeypatch.setattr(Processes, "close", close_and_interrupt)
    loader, seen = fresh(num_workers=1), []
    with pytest.raises(KeyboardInterrupt):
        seen.extend(loader)
    assert (len(seen), steps_in(loader.state_dict())) == (STEPS - 1, (0, STEPS - 1))
