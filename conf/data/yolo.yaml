root: ???
flip: true
box_frame: auto  # for photos that EXIF turns, the pixels that boxes refer to: upright, stored
# +data.val_share=0.2 is the share that the seed holds out where there is no validation set.
train:
  _target_: runner.data.detection.yolo.YOLO
  root: ${data.root}
  split: train
  flip: ${data.flip}
  box_frame: ${data.box_frame}
  val_share: ${oc.select:data.val_share,null}
  seed: ${seed}
val:
  _target_: runner.data.detection.yolo.YOLO
  root: ${data.root}
  split: val
  classes: auto
  box_frame: ${data.box_frame}
  val_share: ${oc.select:data.val_share,null}
  seed: ${seed}
predict:
  _target_: runner.data.images.files.WholeImages
