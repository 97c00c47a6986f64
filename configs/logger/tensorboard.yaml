# TensorBoard, beside metrics.csv.
defaults:
  - csv
  - _self_

tensorboard:
  _target_: lightning.pytorch.loggers.TensorBoardLogger
  save_dir: ${run_dir}
  name: ""
  version: tensorboard
  default_hp_metric: false
