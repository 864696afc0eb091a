nproc: auto  # ranks on each node; auto: every visible GPU, else 1
nnodes: 1  # or a range such as "1:4", within which nodes may leave and join
rdzv_endpoint: null  # host:port of the first node, when there are several
rdzv_id: runner
max_restarts: 0
timeout_minutes: 30  # how long a rank waits for the others, or for a batch
