# Follows one of torch's learning rate schedulers. [format 2]
_target_: runner.assembly.torch_policy.TorchPolicy
_recursive_: false  # Keeps Hydra from making the scheduler before there is an optimizer. Leave it false.
clock: auto  # The length of the run. runner fills it in. [auto]
lr: ${optimizer.lr}
interval: step  # Whether the scheduler advances at each step or each epoch, which is then the unit of its lengths. [step or epoch]
scheduler:  # The scheduler, with all its arguments but `optimizer`. total_steps, T_max and total_iters may be auto.
  _target_: ???
