# @package _global_
defaults:
  - override /model: mlp
  - override /task: null

model: {hidden: [64]}
task: {_target_: distillation.loss, temperature: 4, teacher_share: 0.5}
frozen:
  teacher: {_target_: runner.load, directory: outputs/teacher}
monitor: {metric: val/accuracy}
