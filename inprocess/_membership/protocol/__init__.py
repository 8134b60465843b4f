"""The protocol's decisions, with no socket, clock, thread or torch.

`node.py` is one process's whole part in it: a `member`, and a `coordinator` when one is needed.
"""
