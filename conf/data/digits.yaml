train:
  _target_: runner.data.digits.Digits
  split: train
val:
  _target_: runner.data.digits.Digits
  split: val
predict:
  _target_: runner.data.image_files.SmallImageFiles
  input_shape: auto
