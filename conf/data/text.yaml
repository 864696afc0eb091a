# One text file, read as characters. [format 1]
path: ???  # The text file. [text]
context: 128  # The number of characters in one training window.
val_share: 0.1  # The share of the file, at its end, that is held out for validation.
encoding: null  # The file's encoding. null recognises UTF-8, UTF-16 and Windows-1252. [text, or null]
train:  # The training set.
  _target_: runner.data.text.characters.Characters
  split: train  # The part of the data that this set reads.
  path: ${data.path}
  context: ${data.context}
  val_share: ${data.val_share}
  encoding: ${data.encoding}
val:  # The validation set.
  _target_: runner.data.text.characters.Characters
  split: val  # The part of the data that this set reads.
  path: ${data.path}
  context: ${data.context}
  val_share: ${data.val_share}
  encoding: ${data.encoding}
  alphabet: auto  # The characters that the model knows. auto takes them from the training data. [text, or auto]
