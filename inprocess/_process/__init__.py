"""What an attempt leaves in its process."""
