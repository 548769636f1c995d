"""Calls use fewer threads while the cores are crowded, and take them back afterwards."""

import threading
import time

import pytest

from torch_tpu.device_sim import workers


@pytest.fixture
def throttle(monkeypatch):
    monkeypatch.setattr(workers, "_cores", lambda: 8)
    return workers.Throttle()


def test_threads_are_at_least_one_and_at_most_the_cores(throttle):
    assert [throttle.usable(threads, 0) for threads in (0, 1, 5, 8, 10**6)] == [1, 1, 5, 8, 8]


@pytest.mark.parametrize(
    "calls",
    [
        [(0.01, 0.009)] * 9,  # a little time is lost in each
        [(0.01, 0.001), (0.01, 0.01)] * 9,  # much is lost, but never twice running
        [(0.0002, 0.00001)] * 9,  # the calls are too short to tell
    ],
)
def test_a_quiet_machine_keeps_its_threads(throttle, calls):
    for seconds, running in calls:
        throttle.record(8, 100, seconds, running)
        assert throttle.usable(8, 100) == 8


def test_crowding_halves_the_threads_until_it_ends(throttle):
    now, used = 100.0, []
    for _ in range(400):
        threads = throttle.usable(8, now)
        now += 0.01
        throttle.record(threads, now, 0.01, 0.004 if threads > 2 and now < 103 else 0.01)
        used.append(threads)
    assert used[:2] == [8, 8] and used[:300].count(2) > 220 and min(used) == 2
    assert set(used[320:]) == {8}


def test_one_very_long_call_does_not_keep_threads_away_for_long(throttle):
    for _ in range(2):
        throttle.record(8, 100, 60, 1)
    assert (throttle.usable(8, 101), throttle.usable(8, 106)) == (4, 8)


def test_the_pool_notices_a_caller_that_waits_and_never_waits_for_a_helper(throttle):
    pool, release = workers._Pool(), threading.Event()
    try:
        for _ in range(2):
            assert pool.usable(2) == 2
            pool.run(lambda: time.sleep(0.2), [release.wait])
        assert pool.usable(2) == 1
    finally:
        release.set()


def test_threads_take_whole_items_and_share_the_rest():
    meeting = threading.Barrier(3, timeout=20)

    def call(item, threads):
        if item < 3:
            meeting.wait()
        return item, threads

    assert workers.each(call, range(8), 3) == [*((item, 1) for item in range(6)), (6, 3), (7, 3)]


def test_the_first_item_that_fails_raises_in_the_caller():
    with pytest.raises(IndexError):
        workers.each(lambda item, threads: 1 / [1, 0][item], [0, 2, 1, 0], 2)
