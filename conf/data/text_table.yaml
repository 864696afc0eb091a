# A table of texts with their classes. [format 3]
path: ???  # The table's file: CSV, TSV, Parquet, JSON Lines or xlsx. [text]
text: text  # The column that has the texts.
target: label  # The column that has the classes. For task=multilabel: a column of tags, or a list of columns of 0 and 1. [text, or a list]
val_path: null  # A second file to validate on. null: a share of the first is held out, chosen by the seed. [text, or null]
val_share: 0.2  # The share of the rows that is held out for validation, unless val_path is set.
encoding: null  # The file's encoding. null recognises UTF-8, UTF-16 and Windows-1252. [text, or null]
tokenizer: ${oc.select:model.name,bytes}  # bytes, or a Hugging Face name or folder. By default it is the model's, if the model has a name. [text]
context: 256  # The most tokens in one sample. A longer one loses its end.
collate:  # Pads the texts of a batch to one length.
  _target_: runner.data.text.padding.PadTexts
  tokenizer: ${data.tokenizer}
train:  # The training set.
  _target_: runner.data.text.text_table.TextTable
  split: train  # The part of the data that this set reads.
  path: ${data.path}
  text: ${data.text}
  target: ${data.target}
  val_path: ${data.val_path}
  val_share: ${data.val_share}
  seed: ${seed}
  encoding: ${data.encoding}
  tokenizer: ${data.tokenizer}
  context: ${data.context}
val:  # The validation set.
  _target_: runner.data.text.text_table.TextTable
  split: val  # The part of the data that this set reads.
  path: ${data.path}
  text: ${data.text}
  target: ${data.target}
  val_path: ${data.val_path}
  val_share: ${data.val_share}
  seed: ${seed}
  encoding: ${data.encoding}
  tokenizer: ${data.tokenizer}
  context: ${data.context}
  classes: auto  # The class names. auto takes them from the training data. [a list, or auto]
