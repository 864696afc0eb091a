defaults:
  - model: huggingface
  - adapter: lora
  - optimizer: adamw

model: {name: distilbert/distilgpt2, kind: CausalLM, dropout: 0}  # With dropout, the rewards would be noise at first.
task: {_target_: dpo.loss, beta: 0.1}

data:
  path: ???
  context: 512
  val_share: 0.1  # from the start of the file
  collate: dpo.collate
  train:
    _target_: dpo.pairs
    split: train
    path: ${data.path}
    tokenizer: ${model.name}
    context: ${data.context}
    val_share: ${data.val_share}
  val:
    _target_: dpo.pairs
    split: val
    path: ${data.path}
    tokenizer: ${model.name}
    context: ${data.context}
    val_share: ${data.val_share}

optimizer: {lr: 1e-4, weight_decay: 0}
loader: {batch_size: 8}
trainer: {epochs: 1, clip_grad_norm: 1.0}
