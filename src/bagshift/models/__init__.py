"""MIL architectures, each split into a per-patch `encode` and a per-view `pool`."""
