# With --multirun, each setting becomes one Slurm job, through submitit.
defaults:
  - submitit_slurm
  - _self_

nodes: ${trainer.num_nodes}
tasks_per_node: ${trainer.devices}
timeout_min: 60
signal_delay_s: 300  # the time to save in, before the limit
max_num_timeout: 100
stderr_to_stdout: true
