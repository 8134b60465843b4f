"""Faults on request. Nothing here is imported unless the option `inject` is set."""
