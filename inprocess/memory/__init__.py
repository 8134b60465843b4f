"""Training state that outlives an attempt."""
