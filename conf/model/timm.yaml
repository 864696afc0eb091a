_target_: runner.models.zoo.timm_model
name: resnet18.a1_in1k
pretrained: true
num_outputs: auto
