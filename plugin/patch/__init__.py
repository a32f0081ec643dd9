"""Changes to vLLM for which it has no hook. One file each, applied by `ledger`."""
