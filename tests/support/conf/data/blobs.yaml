size: 50
val_size: 21
noise: 0.0
train: {_target_: tests.support.parts.Blobs, size: "${data.size}", noise: "${data.noise}"}
val: {_target_: tests.support.parts.Blobs, size: "${data.val_size}", seed: 1}
