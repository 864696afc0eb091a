# The keys for missing values, dates, ids, the header and data.split_by are in config.yaml.
path: ???  # CSV, TSV, Parquet, JSON Lines or xlsx
target: ???  # the column to predict
val_path: null  # null: the seed splits the rows of `path`
val_share: 0.2
categorical: []  # columns to read as categories although they look like numbers
drop: []
decimal: null  # point, comma; null: as the file shows
encoding: null  # null: UTF-8, UTF-16 or Windows-1252, as the file shows
train:
  _target_: runner.data.tables.table.Table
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
  header: null  # These three hold unless data.header, data.dates or data.ids is set.
  dates: numbers
  ids: drop
  exact_targets: true  # double precision for targets whose differences single precision would lose
val:
  _target_: runner.data.tables.table.Table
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
  exact_targets: ${oc.select:data.train.exact_targets,false}
predict:
  _target_: runner.data.tables.table.Rows
  columns: auto
  decimal: ${data.decimal}
  encoding: ${data.encoding}
