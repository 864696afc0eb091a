_target_: runner.models.mlp.MLP
input_shape: auto
num_outputs: auto
hidden: [256, 128]
dropout: 0.0
batch_norm: false
