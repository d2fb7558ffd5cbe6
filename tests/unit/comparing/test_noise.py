import random

import pytest

from vllm_kiln.comparing import noise
from vllm_kiln.comparing.noise import BETWEEN_TOKENS, CACHE_CAPACITY, PEAK_MEMORY, START, THROUGHPUT, Trial


def busy_round(chance, slowdown, jitter=0.06):
    """The machine's speed drifts by a factor of two, and another program now and then stalls one request."""
    trials = []
    for _ in range(7):
        machine = chance.uniform(1, 2)
        times = [
            machine * chance.lognormvariate(0, jitter) * (3 if chance.random() < 0.05 else 1) for _ in "abc"
        ]
        trials.append(Trial(times[0], times[1] * slowdown, times[2]))
    return trials


def outcome(chance, slowdown, **more):
    rounds = [busy_round(chance, slowdown, **more)]
    while len(rounds) < 3 and noise.is_suspected(BETWEEN_TOKENS, rounds):
        rounds.append(busy_round(chance, slowdown, **more))
    return noise.measure(BETWEEN_TOKENS, rounds).outcome


@pytest.mark.parametrize("jitter", [0.03, 0.1, 0.3])
def test_an_image_is_not_worse_than_itself_however_busy_the_machine(jitter):
    chance = random.Random(1)
    outcomes = [outcome(chance, 1.0, jitter=jitter) for _ in range(300)]
    assert outcomes.count("worse") <= 2


def test_a_quarter_slower_is_found_on_a_busy_machine():
    chance = random.Random(2)
    outcomes = [outcome(chance, 1.25) for _ in range(300)]
    assert outcomes.count("worse") >= 294


def test_what_the_noise_could_hide_is_not_called_the_same():
    chance = random.Random(3)
    outcomes = [outcome(chance, 1.25, jitter=0.5) for _ in range(300)]
    assert outcomes.count("same") <= 15
    assert outcomes.count("noisy") > 150


def test_one_slow_start_blocks_nothing():
    slow_once = [[Trial(20, 30, 20)], [Trial(20, 21, 20)]]
    assert noise.measure(START, slow_once[:1]).outcome == "noisy"
    assert noise.measure(START, slow_once).outcome != "worse"
    assert noise.measure(START, [slow_once[0]] * 2).outcome == "worse"


def test_old_servers_that_differ_from_each_other_raise_the_limit():
    measurement = noise.measure(START, [[Trial(15, 30, 35)]] * 2)
    assert measurement.outcome == "noisy"
    assert measurement.limit > measurement.change > START.floor


@pytest.mark.parametrize(
    ("figure", "new", "expected"),
    [
        (PEAK_MEMORY, 130, "worse"),
        (PEAK_MEMORY, 105, "same"),
        (PEAK_MEMORY, 70, "better"),
        (THROUGHPUT, 130, "better"),
        (CACHE_CAPACITY, 70, "worse"),
    ],
)
def test_each_figure_has_its_direction(figure, new, expected):
    assert noise.measure(figure, [[Trial(100, new, 100)]] * 2).outcome == expected
