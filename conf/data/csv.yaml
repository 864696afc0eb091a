path: ???
target: ???  # the column to predict
val_path: null  # null: the seed splits the rows of `path`
val_share: 0.2
categorical: []  # columns to read as categories although they look like numbers
drop: []
decimal: null  # point, comma; null: as the file shows
encoding: null  # null: UTF-8, UTF-16 or Windows-1252, as the file shows
train:
  _target_: runner.data.table.Table
  split: train
  path: ${data.path}
  target: ${data.target}
  target_kind: auto
  val_path: ${data.val_path}
  val_share: ${data.val_share}
  seed: ${seed}
  categorical: ${data.categorical}
  drop: ${data.drop}
  decimal: ${data.decimal}
  encoding: ${data.encoding}
val:
  _target_: runner.data.table.Table
  split: val
  path: ${data.path}
  target: ${data.target}
  target_kind: auto
  val_path: ${data.val_path}
  val_share: ${data.val_share}
  seed: ${seed}
  columns: auto
  classes: auto
  decimal: ${data.decimal}
  encoding: ${data.encoding}
predict:
  _target_: runner.data.table.Rows
  columns: auto
  decimal: ${data.decimal}
  encoding: ${data.encoding}
