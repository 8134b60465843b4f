"""What a warm spare needs: its isolation from the job, and rank 0's compiled code."""
