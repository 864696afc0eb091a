# Takes in_memory for data that is held in tensors, and multi_epoch for any other. [format 1]
_target_: runner.loader.choose.choose
