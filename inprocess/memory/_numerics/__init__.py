"""Checks that gradients are finite and that replicas agree. docs/numerics.md has the ladder."""
