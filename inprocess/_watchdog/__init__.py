"""Notices that user code has stopped making progress, interrupts it, or has the kernel end it."""
