# Every job starts from this file. The groups are laid over it, then the recipe, then the overrides.
defaults:
  - _self_
  - model: gpt
  - data: text
  - trainer: default
  - strategy: sharded
  - sharding: default
  - callbacks: default
  - logger: csv
  - check: default
  - recipe: gpt
  - override hydra/job_logging: none

model: {}
data: {}
trainer: {}
strategy: {}
sharding: {}
callbacks: {}
logger: {}
check: {}
seed: 0
run_dir: null    # null: a folder below runs/. A folder that holds a checkpoint is resumed.
ckpt_path: null  # a checkpoint to start from
dry_run: false   # true checks the job instead of training it

hydra:
  output_subdir: null
  job:
    name: shardtrain
