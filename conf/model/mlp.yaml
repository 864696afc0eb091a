# A multilayer perceptron. [format 1]
_target_: runner.models.mlp.MLP
input_shape: auto  # The shape of one input. auto takes it from the training data. [a list, or auto]
num_outputs: auto  # The size of the output, such as the number of classes. auto takes it from the training data. [a whole number, or auto]
hidden: [256, 128]  # The width of each hidden layer.
dropout: 0.0  # The dropout rate.
batch_norm: false  # Adds batch norm layers.
