train:
  _target_: runner.data.images.digits.Digits
  split: train
val:
  _target_: runner.data.images.digits.Digits
  split: val
predict:
  _target_: runner.data.images.files.SmallImageFiles
  input_shape: auto
