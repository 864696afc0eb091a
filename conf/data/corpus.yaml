# <name>: {files: <glob>, field: text, weight: <a number, or {phases: [...]}>, separator: "\n"}
sources: {}
tokenizer: ${oc.select:model.name,bytes}  # bytes, or a Hugging Face name or folder
context: 256
val_share: 0.01  # of each source's documents
val_tokens: 1_000_000  # of each source, at most so many are scored; null: all that are held out
train:
  _target_: runner.data.text.corpus.Corpus
  sources: ${data.sources}
  tokenizer: ${data.tokenizer}
  context: ${data.context}
  val_share: ${data.val_share}
val:  # a named set for each source
  _target_: runner.data.text.corpus.HeldOut
  sources: ${data.sources}
  tokenizer: ${data.tokenizer}
  context: ${data.context}
  val_share: ${data.val_share}
  max_tokens: ${data.val_tokens}
