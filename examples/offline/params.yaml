# Trains a tiny GPT-2 and its tokenizer from scratch on Python's language reference. It downloads nothing.
name: offline

sources:
  reference:
    path: data/python-reference.jsonl  # written by `lmloom init`; put your own file, folder or glob here

model:
  scratch: tiny
  max_length: 128

tokenize:
  vocab_size: 2048

train:
  epochs: 3
  global_batch_size: 8
  learning_rate: 3e-3
