path: ???
context: 128
val_share: 0.1  # the end of the file
encoding: null  # null: UTF-8, UTF-16 or Windows-1252, as the file shows
train:
  _target_: runner.data.text.characters.Characters
  split: train
  path: ${data.path}
  context: ${data.context}
  val_share: ${data.val_share}
  encoding: ${data.encoding}
val:
  _target_: runner.data.text.characters.Characters
  split: val
  path: ${data.path}
  context: ${data.context}
  val_share: ${data.val_share}
  encoding: ${data.encoding}
  alphabet: auto
