# No adapter: the model's own weights train. [format 3]
_target_: null
