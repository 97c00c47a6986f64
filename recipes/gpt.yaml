# A small GPT on Python's language reference, or on data.path. The default job.
trainer:
  max_steps: 150
  gradient_clip_val: 1.0
  val_check_interval: 50
  check_val_every_n_epoch: null
