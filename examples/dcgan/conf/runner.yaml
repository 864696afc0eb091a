defaults:
  - data: fashion_mnist
  - optimizer: adam
  - lr_policy: linear

model: {_target_: dcgan.DCGAN, noise: 32, width: 16}
task: {_target_: dcgan.quality}

updates:
  critic: {params: '^critic\.', task: {_target_: dcgan.critic_loss}}
  generator: {params: '^generator\.', task: {_target_: dcgan.generator_loss}}

optimizer: {lr: 1e-3, betas: [0.5, 0.999]}
loader: {batch_size: 64, val_batch_size: 5000}
trainer: {epochs: 2}
monitor: {metric: val/distance, mode: min}
