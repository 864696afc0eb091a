# A weighted mix of text files, tokenized and cut into windows for a language model. [format 3]
sources: {}  # The texts to mix: <name>: {files: <glob>, field: text, weight: <a number, or phases>, separator: "\n"}.
tokenizer: ${oc.select:model.name,bytes}  # bytes, or a Hugging Face name or folder. By default it is the model's, if the model has a name. [text]
context: 256  # The number of tokens in one training window.
val_share: 0.01  # The share of each source's documents that is held out for validation.
val_tokens: 1_000_000  # The most tokens of each source to validate on. null: all that are held out. [a whole number, or null]
bos: auto  # Begins each document with the tokenizer's start token. auto: if the tokenizer adds one to a text. [auto, true or false] [format 5]
mask_documents: false  # Keeps the documents of a window from attending to each other. [format 5]
train:  # The training set.
  _target_: runner.data.text.corpus.Corpus
  sources: ${data.sources}
  tokenizer: ${data.tokenizer}
  context: ${data.context}
  val_share: ${data.val_share}
  bos: ${data.bos}  # [format 5]
  mask_documents: ${data.mask_documents}  # [format 5]
val:  # The validation sets, one for each source.
  _target_: runner.data.text.corpus.HeldOut
  sources: ${data.sources}
  tokenizer: ${data.tokenizer}
  context: ${data.context}
  val_share: ${data.val_share}
  max_tokens: ${data.val_tokens}
  bos: ${data.bos}  # [format 5]
  mask_documents: ${data.mask_documents}  # [format 5]
