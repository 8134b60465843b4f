"""The half of `inprocess verify` that runs in the ranks. Only that command has it imported."""
