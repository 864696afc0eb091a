root: ???
train_split: train  # ImageSets/Main/<name>.txt
val_split: val
flip: true
keep_difficult: false  # true treats difficult objects like any other
box_frame: auto  # for photos that EXIF turns, the pixels that boxes refer to: upright, stored
train:
  _target_: runner.data.voc.VOC
  root: ${data.root}
  split: ${data.train_split}
  flip: ${data.flip}
  keep_difficult: ${data.keep_difficult}
  box_frame: ${data.box_frame}
val:
  _target_: runner.data.voc.VOC
  root: ${data.root}
  split: ${data.val_split}
  classes: auto
  keep_difficult: ${data.keep_difficult}
  box_frame: ${data.box_frame}
predict:
  _target_: runner.data.image_files.WholeImages
