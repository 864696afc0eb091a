defaults:
  - data: fashion_mnist
  - optimizer: adam

model: {_target_: vae.VAE, latent: 16, width: 256}
task: {_target_: vae.loss}
callbacks:
  samples: {_target_: vae.Samples}

schedules:
  beta: {phases: [{kind: linear, start: 0, end: 2, share: 0.5}, {kind: constant}]}

optimizer: {lr: 3e-3}
loader: {batch_size: 128}
trainer: {epochs: 5}
monitor: {metric: val/nats, mode: min}  # The loss itself changes with beta.
