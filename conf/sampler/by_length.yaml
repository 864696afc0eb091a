_target_: runner.loader.samplers.ByLength
dataset: auto
batch_size: auto
drop_last: auto
window: 50  # batches whose samples are sorted together; more pad less, and vary less between epochs
