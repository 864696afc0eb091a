defaults:
  - data: fashion_mnist
  - optimizer: adamw
  - freezer: dynamic

model: {_target_: byol.BYOL, num_classes: auto}

updates:
  byol: {params: '^(online|predictor)\.', task: {_target_: byol.loss}}
  probe: {params: '^probe\.', optimizer: {_target_: torch.optim.Adam, lr: 1e-2}}  # by the usual task, classification

freezer:
  rules:
    teacher: {regex: '^teacher\.', mode: train}  # Its batch norm keeps learning.
schedules:
  momentum: {phases: [{kind: cosine, start: 0.99, end: 1}]}
callbacks:
  teacher:
    _target_: runner.optim.moving_average.MovingAverage
    source: online
    target: teacher
    momentum: momentum
    buffers: own

optimizer: {lr: 3e-3}
loader: {batch_size: 256}
trainer: {epochs: 4}
