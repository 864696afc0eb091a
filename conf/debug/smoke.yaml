# @package _global_
# Training, validation, test, a save and a restore, on a few batches. [format 2]
debug: {mode: smoke}
loader: {num_workers: 0}
trainer: {compile: false, val_batches: 2}
