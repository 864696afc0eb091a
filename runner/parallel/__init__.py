"""Training on several ranks: the process group, agreement among ranks, DDP, FSDP and slices."""
