# A ResNet-50 with DeiT's augmentation, for imagenet_lightning.py.
seed: 0
output: runs/imagenet
resume: null

data:
  _target_: feedline.lightning.ImageNetDataModule
  data_dir: ???
  image_size: 224
  seed: ${seed}
  global_batch_size: 1024
  drop_last: true
  num_workers: null # a fair share of the cores
  num_aug_repeats: 3
  cache_val_dataset: true
  train_transforms:
    _target_: timm.data.create_transform
    input_size: ${data.image_size}
    is_training: true
    auto_augment: rand-m9-mstd0.5-inc1
    interpolation: bicubic
    re_prob: 0.25
    re_mode: pixel
  val_transforms:
    _target_: timm.data.create_transform
    input_size: ${data.image_size}
    interpolation: bicubic
    crop_pct: 0.875
  mixup:
    _target_: feedline.Mixup
    mixup_alpha: 0.8
    cutmix_alpha: 1.0
    label_smoothing: 0.1

model:
  name: resnet50
  lr: 1.0e-3
  weight_decay: 0.05

trainer:
  _target_: lightning.pytorch.Trainer
  accelerator: auto
  devices: auto
  num_nodes: 1
  precision: bf16-mixed
  max_epochs: 300
  default_root_dir: ${output}
  callbacks:
    - _target_: lightning.pytorch.callbacks.ModelCheckpoint
      dirpath: ${output}
      every_n_train_steps: 500
      save_last: true
