"""What launchers and schedulers tell a process."""
