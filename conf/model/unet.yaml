_target_: runner.models.unet.UNet
input_shape: auto
num_outputs: auto
channels: [16, 32, 64]  # one stage each, at half the size of the one before
