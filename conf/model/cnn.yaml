_target_: runner.models.cnn.CNN
input_shape: auto
num_outputs: auto
channels: [32, 64]  # one stage each: convolutions, then pooling
convs_per_stage: 1
hidden: 128
dropout: 0.0
batch_norm: false
