"""Statistical tests of whether retry delays increase and are jittered, for any backoff scheme.

A single series of random delays shows neither property, so the tests use many clients in the same
outage. Each sample holds one client's delays in order, in seconds.
"""

from __future__ import annotations

from statistics import fmean, stdev

Samples = list[list[float]]

_TOLERANCE_SECONDS = 1e-4
"""Two waits that differ by less than this count as equal."""


def _is_wait_significantly_longer(samples: Samples, baseline_index: int, index: int) -> bool:
    """Return whether wait `index` exceeds wait `baseline_index` by four standard errors.

    The false positive rate is about 1 in 30,000.
    """
    differences = [waits[index] - waits[baseline_index] for waits in samples]
    return bool(
        fmean(differences) > _TOLERANCE_SECONDS + 4 * stdev(differences) / len(differences) ** 0.5
    )


def has_increasing_delays(samples: Samples) -> bool:
    """Return whether the last delay in `samples` significantly exceeds the first.

    Return False if any delay before the last is significantly shorter than its predecessor.
    """
    last_index = min(map(len, samples)) - 1
    # Exclude the last wait, which a deadline may truncate.
    shrinks = any(_is_wait_significantly_longer(samples, n, n - 1) for n in range(1, last_index))
    return _is_wait_significantly_longer(samples, 0, last_index) and not shrinks


def has_jittered_waits(samples: Samples) -> bool:
    """Return whether the delays in `samples` are jittered across clients.

    For at least one retry, the range of the delays must exceed `_TOLERANCE_SECONDS` plus 0.5% of
    their mean. Only the first delay, or one at the maximum, may be equal for all clients.
    """
    columns = list(zip(*samples, strict=False))
    longest_wait = max(map(max, columns))
    # Some common schemes have a fixed first wait, and some apply the cap after the jitter.
    for waits in columns[1:]:
        is_constant = max(waits) - min(waits) <= _TOLERANCE_SECONDS
        is_capped = longest_wait - min(waits) <= _TOLERANCE_SECONDS
        if is_constant and not is_capped:
            return False
    return any(
        max(waits) - min(waits) > _TOLERANCE_SECONDS + 0.005 * fmean(waits) for waits in columns
    )


def describe_backoff_problem(samples: Samples, *, must_grow: bool = True) -> str:
    """Return an error message for the waits in `samples`, or "" if they are acceptable.

    Growth is required only if `must_grow` is true.
    """
    means = [fmean(column) for column in zip(*samples, strict=False)]
    means_text = ", ".join(f"{mean:.2f}" for mean in means)
    if max(means) <= _TOLERANCE_SECONDS:
        return "the next attempt follows with no wait at all. Back off: wait longer each time."
    if not has_jittered_waits(samples):
        return (
            f"{len(samples)} clients had the same waits ({means_text} s), so they would all retry "
            "at the same time. Add jitter to every wait."
        )
    if must_grow and not has_increasing_delays(samples):
        return f"the waits do not grow: over {len(samples)} clients they average {means_text} s."
    return ""
