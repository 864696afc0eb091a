_target_: runner.assembly.torch_policy.TorchPolicy
_recursive_: false
clock: auto
lr: ${optimizer.lr}
interval: step  # step, epoch: when the scheduler steps, and so the unit of its lengths
scheduler:  # with its arguments but `optimizer`; total_steps, T_max and total_iters may be auto
  _target_: ???
