_target_: runner.optim.phases.Phases
clock: auto
lr: ${optimizer.lr}
# `start` and `end` multiply optimizer.lr. A phase lasts `steps`, `epochs` or a `share` of the run;
# the last one may leave its length out and take the rest.
phases:
  - {kind: linear, start: 0.1, end: 1.0, share: 0.05}
  - {kind: cosine, start: 1.0, end: 0.0}
