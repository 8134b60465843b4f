"""Faults on request. Nothing here is imported but for the option `inject`, and `verify`."""
