# By itself this trains the teacher. experiment=student trains the student.
defaults:
  - data: fashion_mnist
  - model: cnn
  - optimizer: adamw

optimizer: {lr: 3e-3}
loader: {batch_size: 128}
trainer: {epochs: 4}
