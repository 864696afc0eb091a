_target_: runner.models.huggingface.huggingface_model
name: ???  # on the Hugging Face hub, or a folder
kind: auto  # what follows AutoModelFor, such as CausalLM or SequenceClassification; auto: what the data is for
pretrained: true  # false: the architecture alone
dropout: null  # every dropout rate of the model; null: its own
dtype: float32  # of the weights; trainer.precision is that of the arithmetic
config: {}  # other settings of the model's config.json, as in +model.config.n_layer=2
use_kernels: false  # true lets transformers download faster layers for the GPU from its hub, and run them
# What the data says of itself, to size the head and to refuse data that does not fit.
task: auto
classes: auto
tokenizer: auto
vocab_size: auto
context: auto
pad_token: auto
