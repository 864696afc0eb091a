"""`runner clean`: removing the checkpoints that runs which have ended no longer need."""
