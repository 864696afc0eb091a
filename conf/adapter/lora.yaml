_target_: runner.models.lora.Lora
rank: 8
alpha: 16  # the update is scaled by alpha / rank
dropout: 0.0
targets: auto  # the layers to adapt: auto (peft's choice for the model, or else all), all, a regex, or a list of names
train: auto  # the parameters to train whole: auto (the head, and what init_from lacks), a regex, or null
