# GPT-2 on WikiText-2, under DeepSpeed ZeRO-2 with the optimizer in CPU memory. README.md has the steps.
name: gpt2-wikitext

sources:
  wikitext:
    dataset: Salesforce/wikitext  # its own validation and test splits are kept
    subset: wikitext-2-raw-v1

model:
  base: openai-community/gpt2
  max_length: 512

train:
  strategy: deepspeed
  deepspeed: {stage: 2, offload_optimizer: true}
  epochs: 3
  global_batch_size: 8
  learning_rate: 5e-5
  validation: {steps: 200, max_rows: 64}
  samples: {prompts: [Once upon a time], temperature: 1.0, top_k: 50, top_p: 0.95}
  trackers: [wandb]

notify:
  events: [started, stage_finished, stage_retried, stage_failed, finished, crashed]
