# A model from Hugging Face's transformers. [format 2]
_target_: runner.models.huggingface.huggingface_model
name: ???  # The model's name on the Hugging Face hub, or a folder. [text]
kind: auto  # What follows AutoModelFor, such as CausalLM or MaskedLM, or AutoModel for no head. auto: what the data is for. [text]
pretrained: true  # Starts from pretrained weights. false takes only the architecture.
dropout: null  # Replaces every dropout rate of the model. null keeps its own. [a number, or null]
dtype: float32  # The type of the weights. trainer.precision is that of the arithmetic. [float32, bfloat16 or float16]
config: {}  # Other settings of the model's config.json, as in +model.config.n_layer=2.
use_kernels: false  # Lets transformers download faster GPU layers from its hub, and run them. [format 4]
task: auto  # The task that the data is for. auto takes it from the training data. [text]
classes: auto  # The class names, which size the head. auto takes them from the training data. [a list, or auto]
tokenizer: auto  # The data's tokenizer, which must fit the model. auto takes it from the training data. [text]
vocab_size: auto  # The number of different tokens. auto takes it from the training data. [a whole number, or auto]
context: auto  # The most tokens in one input. auto takes it from the training data. [a whole number, or auto]
pad_token: auto  # The token that pads a batch. auto takes it from the training data. [a whole number, or auto]
