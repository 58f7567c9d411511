"""Learning-rate schedules. Each maps a stage's progress, from 0 to 1, to a factor on the rate."""

import math


def decay_polynomially(progress: float) -> float:
    return (1 - progress) ** 0.9


def decay_by_cosine(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2


def warm_up_then_decay(progress: float) -> float:
    """Rise linearly over the first 4.5% of the stage, and decay by a cosine."""
    return min(1.0, 0.1 + progress / 0.05) * decay_by_cosine(progress)
