# LoRA on SmolLM2-135M: the frozen weights are sharded too, and only the adapters are saved.
defaults:
  - override /model: causal_lm
  - _self_

model:
  pretrained: HuggingFaceTB/SmolLM2-135M
  lora: {r: 8, lora_alpha: 16, target_modules: [q_proj, v_proj]}
  lr: 1.0e-3
  warmup_steps: 5

data:
  tokenizer: ${model.pretrained}
  seq_len: 64
  batch_size: 2
  val_samples: 24

trainer:
  max_steps: 30
  gradient_clip_val: 1.0
  val_check_interval: 15
  check_val_every_n_epoch: null

strategy:
  deferred_init: true
  save_trainable_only: true
