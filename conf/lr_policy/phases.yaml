# Runs several learning rate curves, one after another. [format 1]
_target_: runner.optim.phases.Phases
clock: auto  # The length of the run. runner fills it in. [auto]
lr: ${optimizer.lr}
phases:  # The curves. `start` and `end` multiply optimizer.lr. Each lasts `steps`, `epochs` or a `share`; the last may take the rest.
  - {kind: linear, start: 0.1, end: 1.0, share: 0.05}
  - {kind: cosine, start: 1.0, end: 0.0}
