"""What one process keeps from one attempt to the next."""


class Vault:
    def kept_bytes(self) -> int:
        """How much of the GPU's memory it holds."""
        return 0

    def close(self) -> None:
        """The wrapped call is ending."""
