"""Jobs that share threads step by step."""

from threading import Event

import pytest

from dataselect.threads import Relay


def test_no_job_waits_for_the_step_of_another():
    finished = Event()

    def slow():
        assert finished.wait(60)
        yield 100

    def last():
        yield 3
        finished.set()

    assert list(Relay([slow(), iter([0, 1]), iter([2]), last()], 2)) == [0, 1, 2, 3, 100]


def test_a_rest_finishes_the_running_steps_and_starts_none():
    begun, ended, go = [], [], Event()

    def job(waits):
        for step in range(3):
            begun.append(step)
            assert not waits or go.wait(60)
            ended.append(step)
            yield 1

    relay = Relay([job(False), job(True)], 2)
    amounts = iter(relay)
    next(amounts)
    go.set()
    relay.rest()
    assert begun == ended == [0, 0]
    assert sum(amounts) == 5


def test_a_step_that_fails_is_no_point_of_rest():
    go = Event()

    def failing():
        go.wait(60)
        yield 1 // 0

    relay = Relay([iter([1]), failing()], 2)
    amounts = iter(relay)
    next(amounts)
    go.set()
    with pytest.raises(ZeroDivisionError):
        relay.rest()
