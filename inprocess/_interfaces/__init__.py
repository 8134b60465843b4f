"""Base classes of what the restart loop calls: the user's hooks, and our participants."""
