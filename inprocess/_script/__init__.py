"""`inprocess run --wrap`: runs a script that knows nothing of us as the wrapped function."""
