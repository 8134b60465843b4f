"""Each replica group's cycle of attempts, what ends one, and the rounds between groups."""
