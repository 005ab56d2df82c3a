"""A rate limit, for snapshots, log lines and retries."""


class Ration:
    """Allows a burst, and then one more in each interval."""

    def __init__(self, burst: int, interval: float) -> None:
        self._burst, self._interval = burst, interval
        self._paid_until = float("-inf")

    def spend(self, now: float) -> None:
        self._paid_until = max(self._paid_until, now) + self._interval

    def is_spent(self, now: float) -> bool:
        return now < self._paid_until - (self._burst - 1) * self._interval

    def take(self, now: float) -> bool:
        """Spend one if there is one, and return whether there was."""
        if has_one := not self.is_spent(now):
            self.spend(now)
        return has_one
