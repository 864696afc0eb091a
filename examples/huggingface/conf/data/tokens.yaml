path: ???
context: 64
train:
  _target_: tokens.windows
  split: train
  path: ${data.path}
  context: ${data.context}
  tokenizer: ${model.pretrained_model_name_or_path}
val:
  _target_: tokens.windows
  split: val
  path: ${data.path}
  context: ${data.context}
  tokenizer: ${model.pretrained_model_name_or_path}
