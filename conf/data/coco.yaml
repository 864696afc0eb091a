root: ???
train_images: train2017  # These four are relative to root. Left like this and absent, they are looked for.
train_annotations: annotations/instances_train2017.json
val_images: val2017
val_annotations: annotations/instances_val2017.json
flip: true
box_frame: auto  # for photos that EXIF turns, the pixels that boxes refer to: upright, stored
# +data.val_share=0.2 is the share that the seed holds out where there is no validation set.
train:
  _target_: runner.data.detection.coco.COCO
  root: ${data.root}
  images: ${data.train_images}
  annotations: ${data.train_annotations}
  split: train
  paired_images: ${data.val_images}
  paired_annotations: ${data.val_annotations}
  val_share: ${oc.select:data.val_share,null}
  seed: ${seed}
  flip: ${data.flip}
  box_frame: ${data.box_frame}
val:
  _target_: runner.data.detection.coco.COCO
  root: ${data.root}
  images: ${data.val_images}
  annotations: ${data.val_annotations}
  split: val
  paired_images: ${data.train_images}
  paired_annotations: ${data.train_annotations}
  val_share: ${oc.select:data.val_share,null}
  seed: ${seed}
  classes: auto
  box_frame: ${data.box_frame}
predict:
  _target_: runner.data.images.files.WholeImages
