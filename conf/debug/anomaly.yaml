# @package _global_
# Names the first layer that gives a NaN.
debug: {mode: anomaly}
loader: {num_workers: 0}
trainer: {compile: false}
