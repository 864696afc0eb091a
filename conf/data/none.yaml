# No data, for a task that makes its own samples. Its batch is their number, and an epoch is one step. [format 5]
train:  # The training set.
  _target_: runner.loader.no_data.NoData
  samples: ${loader.batch_size}
val: null  # The validation set. null trains without validation. [a map, or null]
