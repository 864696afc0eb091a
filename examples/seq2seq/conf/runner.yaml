defaults:
  - task: model_loss
  - model: huggingface
  - optimizer: adamw

model: {name: google-t5/t5-small, kind: Seq2SeqLM}
data:
  path: ???
  context: 128
  train: {_target_: pairs.read, split: train, path: "${data.path}", tokenizer: "${model.name}", context: "${data.context}"}
  val: {_target_: pairs.read, split: val, path: "${data.path}", tokenizer: "${model.name}", context: "${data.context}"}
  collate:
    _target_: transformers.DataCollatorForSeq2Seq
    tokenizer: {_target_: transformers.AutoTokenizer.from_pretrained, _args_: ["${model.name}"]}

optimizer: {lr: 3e-4}
loader: {batch_size: 16}
trainer: {epochs: 3, clip_grad_norm: 1.0}
