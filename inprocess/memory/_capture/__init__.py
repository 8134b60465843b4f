"""Takes the state out of the user's objects as snapshots, and keeps those in this process."""
