"""Who is in the job: `protocol` decides, and `transport` does the I/O.

docs/architecture.md explains the protocol.
"""
