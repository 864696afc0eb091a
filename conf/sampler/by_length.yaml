# Puts samples of similar length into one batch, so that less is padded. [format 2]
_target_: runner.loader.samplers.ByLength
dataset: auto  # The training set. runner fills it in. [auto]
batch_size: auto  # The value of loader.batch_size. runner fills it in. [auto]
drop_last: auto  # The value of loader.drop_last. runner fills it in. [auto]
window: 50  # How many batches are sorted together. More means less padding, and less variety between epochs.
