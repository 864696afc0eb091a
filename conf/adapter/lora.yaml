# LoRA: freezes the model, and trains a low-rank update beside each chosen layer. [format 3]
_target_: runner.models.lora.Lora
rank: 8  # The rank of each low-rank update.
alpha: 16  # Each update is scaled by alpha / rank. [a number]
dropout: 0.0  # The dropout rate on the input of each update.
targets: auto  # The layers to adapt: all, a regex or a list of names. auto: peft's choice for the model, or else all. [text, or a list]
train: auto  # A regex of the parameters to train in full. auto: the head, and what init_from lacks. [text, or null]
