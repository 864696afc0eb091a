# @package _global_
# Predict a column of numbers in a table. Give data.path and data.target; for classes, task=classification. [format 1]
defaults:
  - override /task: regression
  - override /data: csv
  - override /optimizer: adamw

model:
  hidden: [64, 64]
  dropout: 0.1
trainer:
  epochs: 30
