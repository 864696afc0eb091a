# @package _global_
# Names the first layer that gives a NaN. [format 2]
debug: {mode: anomaly}
loader: {num_workers: 0}
trainer: {compile: false}
