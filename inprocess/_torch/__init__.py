"""Hooks on torch, resets of its state, and the rest of its private names that we use.

The tests fail when one of those names moves.
"""
