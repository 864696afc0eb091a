root: ???
train_split: train  # ImageSets/Main/<name>.txt, or a folder
val_split: val
flip: true
keep_difficult: false  # true treats difficult objects like any other
box_frame: auto  # for photos that EXIF turns, the pixels that boxes refer to: upright, stored
# +data.val_share=0.2 is the share that the seed holds out where there is no validation set.
train:
  _target_: runner.data.detection.voc.VOC
  root: ${data.root}
  split: ${data.train_split}
  side: train
  paired: ${data.val_split}
  val_share: ${oc.select:data.val_share,null}
  seed: ${seed}
  flip: ${data.flip}
  keep_difficult: ${data.keep_difficult}
  box_frame: ${data.box_frame}
val:
  _target_: runner.data.detection.voc.VOC
  root: ${data.root}
  split: ${data.val_split}
  side: val
  paired: ${data.train_split}
  val_share: ${oc.select:data.val_share,null}
  seed: ${seed}
  classes: auto
  keep_difficult: ${data.keep_difficult}
  box_frame: ${data.box_frame}
predict:
  _target_: runner.data.images.files.WholeImages
