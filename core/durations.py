"""Lengths and points of time, in words."""

import math
import time


def duration(seconds: float) -> str:
    if not math.isfinite(seconds):
        return "?"
    minutes, rest = divmod(max(0, round(seconds)), 60)
    hours, minutes = divmod(minutes, 60)
    if hours >= 48:
        return f"{hours // 24}d {hours % 24}h"
    return f"{hours}h {minutes:02}m" if hours else f"{minutes}m {rest:02}s" if minutes else f"{rest}s"


def clock_time(moment: float, now: float) -> str:
    """Local time, with as much of the date as tells it from `now`."""
    try:
        then, today = time.localtime(moment), time.localtime(now)
    except (OverflowError, OSError, ValueError):
        return "?"
    if then[:3] == today[:3]:
        return time.strftime("%H:%M", then)
    if 0 < moment - now < 6 * 86400:
        return time.strftime("%a %H:%M", then)
    return time.strftime("%b %d %H:%M" if abs(moment - now) < 180 * 86400 else "%Y-%m-%d", then)
