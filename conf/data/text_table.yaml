path: ???  # CSV, TSV, Parquet, JSON Lines or xlsx
text: text  # the column of texts
target: label  # the column of classes
val_path: null  # null: the seed splits the rows of `path`
val_share: 0.2
encoding: null  # null: UTF-8, UTF-16 or Windows-1252, as the file shows
tokenizer: ${oc.select:model.name,bytes}  # bytes, or a Hugging Face name or folder
context: 256  # tokens; a longer text loses its end
collate:
  _target_: runner.data.text.padding.PadTexts
  tokenizer: ${data.tokenizer}
train:
  _target_: runner.data.text.text_table.TextTable
  split: train
  path: ${data.path}
  text: ${data.text}
  target: ${data.target}
  val_path: ${data.val_path}
  val_share: ${data.val_share}
  seed: ${seed}
  encoding: ${data.encoding}
  tokenizer: ${data.tokenizer}
  context: ${data.context}
val:
  _target_: runner.data.text.text_table.TextTable
  split: val
  path: ${data.path}
  text: ${data.text}
  target: ${data.target}
  val_path: ${data.val_path}
  val_share: ${data.val_share}
  seed: ${seed}
  encoding: ${data.encoding}
  tokenizer: ${data.tokenizer}
  context: ${data.context}
  classes: auto
