"""What training frameworks need across a restart. None is imported unless the user has."""
