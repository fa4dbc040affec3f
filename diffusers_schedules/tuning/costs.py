"""How a budget of model calls is shared out."""

import math
from typing import NamedTuple

from diffusers_schedules.tuning.fit import DELAYS, ROUNDS, entered_steps

# The default budget: enough calls for a dozen trajectories, and as many more as a small sample needs to teach as much.
FEWEST_CALLS, NUMBERS_SEEN, MAX_DEFAULT_BUDGET = 500, 64_000_000, 32_000
FEWEST_REFERENCE_STEPS, MOST_REFERENCE_STEPS = 24, 64
HELD_OUT_SHARE = 1 / 8
# Levels are tried out on this share of the trajectories, up to the most. Fewer than the fewest could not rank them.
TRIAL_SHARE, FEWEST_IN_TRIAL, MOST_IN_TRIAL = 1 / 3, 24, 384
# The references for img2img get the usual share of the budget, or one batch for each step if that is within the most.
USUAL_ENTERED_SHARE, MOST_ENTERED_SHARE, MOST_ENTERED, MAX_ENTERED_STEPS = 1 / 8, 0.3, 256, 16


def _entering_calls(count: int) -> int:
    """Each reference begins with a call that is thrown away."""
    return sum(entered_steps(left) + 1 for left in range(1, count))


class Costs(NamedTuple):
    """The steps of a reference, the batches to fit to and to check on, and the most calls that all this takes.

    The first `trial` batches also try out levels, and the first `entered[count]` also start img2img runs.
    """

    steps: int
    fitting: range
    held_out: range
    trial: int
    entered: dict[int, int]
    calls: int

    @staticmethod
    def within(budget: int | None, counts: list[int], batch_size: int, sample_size: int, prompted: bool) -> "Costs":
        if budget is None:
            budget = min(FEWEST_CALLS + NUMBERS_SEEN // sample_size, MAX_DEFAULT_BUDGET)
        steps = min(max(FEWEST_REFERENCE_STEPS, 3 * counts[-1]), MOST_REFERENCE_STEPS)
        in_all = budget // batch_size - 1
        served = [
            n
            for n in counts
            if prompted and 1 < n <= MAX_ENTERED_STEPS and _entering_calls(n) <= MOST_ENTERED_SHARE * in_all
        ]
        entering = _entering_calls(served[-1]) if served else 0
        entered = max(1, min(round(USUAL_ENTERED_SHARE * in_all / max(1, entering)), MOST_ENTERED // batch_size))
        in_all -= entered * entering
        each, in_trial = steps + ROUNDS * counts[-1] + 1, len(DELAYS) * (counts[-1] + 1)
        trial = min(int(in_all / (each / TRIAL_SHARE + in_trial)), max(3, MOST_IN_TRIAL // batch_size))
        trial *= trial >= 2 and trial * batch_size >= FEWEST_IN_TRIAL
        batches = max(2, (in_all - trial * in_trial) // each)
        checked = math.ceil(batches * HELD_OUT_SHARE)
        entered = min(entered, batches - checked)
        calls = 1 + batches * steps + sum(counts) * (ROUNDS * (batches - checked) + 2 * checked + len(DELAYS) * trial)
        # A fit whose first call has moved asks for that one first.
        calls += len(counts) * (batches - checked + len(DELAYS) * trial) + entered * sum(map(_entering_calls, served))
        fitting, held_out = range(batches - checked), range(-checked, 0)
        return Costs(steps, fitting, held_out, trial, dict.fromkeys(served, entered), calls * batch_size)
