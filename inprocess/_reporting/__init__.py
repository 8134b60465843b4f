"""What rank 0 tells the world outside the job. None of it may hold a restart up, or fail one."""
