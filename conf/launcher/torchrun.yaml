# Starts one training process for each device, with torchrun. [format 1]
# Written from runner/config/settings.py, which declares these keys.
nproc: auto  # The training processes (ranks) on each machine. auto: one for each GPU, or 1.
nnodes: 1  # The number of machines, or a range such as "1:4" if they may come and go.
rdzv_endpoint: null  # The host:port of the first machine, when there are several.
rdzv_id: runner  # A name that tells apart runs which share an endpoint.
max_restarts: 0  # How many times a failed run restarts from its last checkpoint.
timeout_minutes: 30  # How long a process waits for the others, or for a batch, before it fails.
