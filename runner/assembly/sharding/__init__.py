"""Building a model that FSDP is going to shard."""
