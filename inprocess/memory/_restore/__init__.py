"""Finds the newest step that is whole, and brings it to the ranks that lack it."""
