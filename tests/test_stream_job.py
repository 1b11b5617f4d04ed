"""A real two-rank job on a stream that three writers are filling."""

import json
import time

from redis_servers import place, redis_server  # noqa: F401
from stream_data import meanwhile, numbered, written
from support import TESTS, torchrun

# ruff: noqa: F811


def test_two_ranks_keep_step_on_three_uneven_writers_and_each_loader_and_attempt_has_its_own_cuts(
    place, tmp_path, monkeypatch
):
    def simulate(first, chunk, pause):
        with written(place, 0, writers=3, max_samples=48, timeout=250) as out:
            for start in range(first, first + 100, chunk):
                out.put(**numbered(start, min(start + chunk, first + 100)))
                time.sleep(pause)
            out.finish()

    monkeypatch.setenv("PET_MAX_RESTARTS", "1")
    writers = [meanwhile(simulate, *pace) for pace in [(0, 1, 0.002), (100, 7, 0.03), (200, 19, 0)]]
    torchrun(2, TESTS / "jobs/streamed.py", *place, tmp_path / "rank")
    for writer in writers:
        writer.result()
    (sides, steps), (other_sides, other_steps) = (json.loads((tmp_path / f"rank.{r}").read_text()) for r in (0, 1))
    assert sides == other_sides == [8, 12]
    assert [step[1:] for step in steps] == [step[1:] for step in other_steps]
    assert {step[1] for step in steps} == {6}
    assert sorted(number for step in steps + other_steps for number in step[0]) == list(range(300))
    assert steps[-1][3]["epoch"] > 5
