"""Finds out what went wrong: who is to blame, where each rank stood, and what leaked."""
