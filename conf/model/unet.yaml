# A small U-Net, for segmentation. [format 2]
_target_: runner.models.unet.UNet
input_shape: auto  # The shape of one input. auto takes it from the training data. [a list, or auto]
num_outputs: auto  # The size of the output, such as the number of classes. auto takes it from the training data. [a whole number, or auto]
channels: [16, 32, 64]  # The number of channels in each stage. Each stage halves the size of the image.
