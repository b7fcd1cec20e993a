# LoRA on a Llama-family model, from conversations in ShareGPT's form. README.md has the steps.
name: python-helper

sources:
  chats:
    path: data/python-chats.jsonl  # written by `lmloom init`; put your own file here

model:
  base: HuggingFaceTB/SmolLM2-135M-Instruct
  max_length: 256
  lora: {r: 16, alpha: 32, dropout: 0.05}

train:
  max_steps: 12  # remove this to train for a whole epoch
  global_batch_size: 4
  learning_rate: 5e-4
  gradient_checkpointing: true
  samples: {prompts: ["What does math.floor do in Python?"], temperature: 0}
