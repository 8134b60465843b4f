"""Who is in the job. docs/architecture.md explains the protocol.

`node`, `member`, `search`, `coordinator`, `electorate` and `causes` decide, and touch no socket,
clock or torch. `links`, `session`, `meeting` and `addresses` do the I/O.
"""
