"""Writes snapshots to a directory, and reads them back."""
