# Prompts with answers, or chats, to fine-tune a language model on the answers. [format 2]
path: ???  # A JSON Lines, JSON or Parquet file, or a table. Each record has a prompt and an answer, or a chat. [text]
val_path: null  # A second file to validate on. null: a share of the first is held out, chosen by the seed. [text, or null]
val_share: 0.1  # The share of the rows that is held out for validation, unless val_path is set.
prompt: prompt  # The field that has the prompt, or a list of fields to join. The default also finds instruction with input, and question. [text, or a list]
answer: answer  # The field that has the answer. The default also finds completion, output and response.
encoding: null  # A CSV or TSV file's encoding. null recognises UTF-8, UTF-16 and Windows-1252. [text, or null]
tokenizer: ${oc.select:model.name,bytes}  # bytes, or a Hugging Face name or folder. By default it is the model's, if the model has a name. [text]
template: auto  # How prompts and answers are joined. auto: by the tokenizer's chat template, if it has one. [auto or plain]
context: 512  # The most tokens in one sample. A longer one loses its end.
pack: false  # Puts several examples into each sequence of data.context tokens, in place of padding. [format 5]
collate: runner.data.text.padding.pad_tokens  # Pads the texts of a batch to one length.
train:  # The training set.
  _target_: runner.data.text.instructions.Instructions
  split: train  # The part of the data that this set reads.
  path: ${data.path}
  val_path: ${data.val_path}
  val_share: ${data.val_share}
  seed: ${seed}
  prompt: ${data.prompt}
  answer: ${data.answer}
  tokenizer: ${data.tokenizer}
  template: ${data.template}
  context: ${data.context}
  table_encoding: ${data.encoding}
  pack: ${data.pack}  # [format 5]
val:  # The validation set.
  _target_: runner.data.text.instructions.Instructions
  split: val  # The part of the data that this set reads.
  path: ${data.path}
  val_path: ${data.val_path}
  val_share: ${data.val_share}
  seed: ${seed}
  prompt: ${data.prompt}
  answer: ${data.answer}
  tokenizer: ${data.tokenizer}
  template: ${data.template}
  context: ${data.context}
  table_encoding: ${data.encoding}
  pack: ${data.pack}  # [format 5]
