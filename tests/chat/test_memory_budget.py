import random
import threading

import pytest

from tandem.chat.lru import BoundedCache
from tandem.chat.memory_budget import Charge, MemoryBudget
from tandem.errors import RequestError


def holding(budget, size):
    charge = Charge(budget)
    charge.add(size, "a test")
    budget.end_preparation(charge)
    return charge


def test_large_requests_wait_in_order_and_small_ones_pass_them():
    budget = MemoryBudget(600)
    running = holding(budget, 400)
    first, second = Charge(budget), Charge(budget)
    grants = [budget.grow(first, 300, "a test"), budget.grow(second, 90, "a test")]
    assert [grant.done() for grant in grants] == [False, False]
    assert holding(budget, 10).size == 10
    running.release()
    assert [grant.done() for grant in grants] == [True, False]
    budget.end_preparation(first)
    assert grants[1].done() and budget.used == 400


def test_what_can_never_fit_is_refused_at_once():
    with pytest.raises(RequestError, match=r"its images.*501 MiB.*500.*--request-memory-gb") as refusal:
        Charge(MemoryBudget(600 << 20)).add(501 << 20, "its images")
    assert refusal.value.status == 413


def test_a_request_that_is_given_up_stops_waiting_and_passes_its_turn_on():
    budget = MemoryBudget(600)
    holding(budget, 300)
    first, second = Charge(budget), Charge(budget)
    grants = [budget.grow(first, 300, "a test"), budget.grow(second, 100, "a test")]
    first.release()
    assert grants[0].exception(0).status == 503 and grants[1].done() and budget.used == 400


def test_caches_are_evicted_to_make_room_for_requests():
    segments, images = BoundedCache(300), BoundedCache(300)
    for key in range(3):
        segments.put(key, key, 50)
        images.put(key, key, 100)
    holding(MemoryBudget(600, [segments, images]), 300)
    assert (segments.size, images.size, images.get(2)) == (150, 100, 2)


def test_requests_that_grow_in_steps_never_pass_the_bound_or_deadlock():
    budget, seen = MemoryBudget(6000), []

    def client(generator):
        for _ in range(10):
            charge = Charge(budget)
            for _ in range(4):
                charge.add(generator.choice([1, 30, 600]), "a test")
                with charge.borrow(generator.choice([1, 200, 2500]), "a test"):
                    threading.Event().wait(0.0002)
                    with budget._lock:
                        seen.append(budget.used)
            budget.end_preparation(charge)
            charge.release()

    threads = [threading.Thread(target=client, args=(random.Random(seed),), daemon=True) for seed in range(24)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(60)
    assert len(seen) == 960 and 3000 < max(seen) <= 6000 and (budget.used, budget.waiting) == (0, 0)


def test_a_running_request_grows_past_a_full_pool_but_never_waits():
    budget = MemoryBudget(600)
    running, upload = holding(budget, 10), Charge(budget)
    upload.add(500, "a test")
    running.add_while_running(80, "a test")
    with pytest.raises(RequestError, match="no memory left") as refusal:
        running.add_while_running(20, "a test")
    assert (refusal.value.status, budget.used) == (503, 590)
