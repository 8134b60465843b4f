"""The exception that unwinds the function when an attempt ends."""

from inprocess._watchdog.interrupt import RankShouldRestart

__all__ = ["RankShouldRestart"]
