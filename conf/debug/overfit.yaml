# @package _global_
# One batch, again and again: a loss that does not fall shows a fault in the model or the task. [format 2]
debug: {mode: overfit}
loader: {num_workers: 0}
trainer: {compile: false, max_steps: 200, val_batches: 2}
