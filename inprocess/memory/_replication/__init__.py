"""Sends snapshots to a backup rank, on a group of their own."""
