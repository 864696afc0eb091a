# A small convolutional network. [format 1]
_target_: runner.models.cnn.CNN
input_shape: auto  # The shape of one input. auto takes it from the training data. [a list, or auto]
num_outputs: auto  # The size of the output, such as the number of classes. auto takes it from the training data. [a whole number, or auto]
channels: [32, 64]  # The number of channels in each stage. Each stage halves the size of the image.
convs_per_stage: 1  # The number of convolutions before each pooling.
hidden: 128  # The width of the hidden layer after the convolutions.
dropout: 0.0  # The dropout rate.
batch_norm: false  # Adds batch norm layers.
