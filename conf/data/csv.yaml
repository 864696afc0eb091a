# A table, from which one column is predicted. config.yaml has more keys for tables, such as data.missing. [format 1]
path: ???  # The table's file: CSV, TSV, Parquet, JSON Lines or xlsx. [text]
target: ???  # The column to predict. For task=multilabel: a column of tags, or a list of columns of 0 and 1. [text, or a list]
val_path: null  # A second file to validate on. null: a share of the first is held out, chosen by the seed. [text, or null]
val_share: 0.2  # The share of the rows that is held out for validation, unless val_path is set.
categorical: []  # Columns to read as categories although they look like numbers.
drop: []  # Columns to leave out.
decimal: null  # The decimal separator of numbers. null works it out from the file. [point or comma, or null]
encoding: null  # The file's encoding. null recognises UTF-8, UTF-16 and Windows-1252. [text, or null]
train:  # The training set.
  _target_: runner.data.tables.table.Table
  split: train  # The part of the data that this set reads.
  path: ${data.path}
  target: ${data.target}
  target_kind: auto  # Whether the target is a number or a class. auto takes that from the task. [text]
  val_path: ${data.val_path}
  val_share: ${data.val_share}
  seed: ${seed}
  categorical: ${data.categorical}
  drop: ${data.drop}
  decimal: ${data.decimal}
  encoding: ${data.encoding}
  header: null  # Whether the first row names the columns, unless data.header is set. [true or false, or null] [format 2]
  dates: numbers  # How dates are read, unless data.dates is set. [format 2]
  ids: drop  # Whether columns of row numbers and ids are dropped or kept, unless data.ids is set. [format 2]
  exact_targets: true  # Reads targets in double precision where single precision would lose their differences. [true or false] [format 2]
val:  # The validation set.
  _target_: runner.data.tables.table.Table
  split: val  # The part of the data that this set reads.
  path: ${data.path}
  target: ${data.target}
  target_kind: auto  # Whether the target is a number or a class. auto takes that from the task. [text]
  val_path: ${data.val_path}
  val_share: ${data.val_share}
  seed: ${seed}
  columns: auto  # How each column is encoded. auto takes that from the training data. [a list, or auto]
  classes: auto  # The class names. auto takes them from the training data. [a list, or auto]
  decimal: ${data.decimal}
  encoding: ${data.encoding}
  exact_targets: ${oc.select:data.train.exact_targets,false}  # Reads targets in double precision where single precision would lose their differences. [true or false] [format 2]
predict:  # Reads the files that `runner predict` is given.
  _target_: runner.data.tables.table.Rows
  columns: auto  # How each column is encoded. auto takes that from the training data. [a list, or auto]
  decimal: ${data.decimal}
  encoding: ${data.encoding}
