"""The restart loop, one attempt, and the list of participants. Start with `loop.py`."""
