path: ???  # JSON Lines of {"prompt": ..., "answer": ...}, or of {"messages": [{"role": ..., "content": ...}, ...]}
val_path: null  # null: the seed splits the records of `path`
val_share: 0.1
prompt: prompt  # the field; or a list, such as [instruction, input]
answer: answer
tokenizer: ${oc.select:model.name,bytes}  # bytes, or a Hugging Face name or folder
template: auto  # auto: the tokenizer's chat template, if it has one; plain: runner's
context: 512  # tokens; a longer example loses its end
collate: runner.data.text.padding.pad_tokens
train:
  _target_: runner.data.text.instructions.Instructions
  split: train
  path: ${data.path}
  val_path: ${data.val_path}
  val_share: ${data.val_share}
  seed: ${seed}
  prompt: ${data.prompt}
  answer: ${data.answer}
  tokenizer: ${data.tokenizer}
  template: ${data.template}
  context: ${data.context}
val:
  _target_: runner.data.text.instructions.Instructions
  split: val
  path: ${data.path}
  val_path: ${data.val_path}
  val_share: ${data.val_share}
  seed: ${seed}
  prompt: ${data.prompt}
  answer: ${data.answer}
  tokenizer: ${data.tokenizer}
  template: ${data.template}
  context: ${data.context}
