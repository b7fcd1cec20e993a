# yaml-language-server: $schema=.lmloom/params.schema.json
# Fine-tunes distilgpt2 on Python's language reference, in a few minutes on two CPU cores.
name: python-reference

sources:
  reference:
    path: data/python-reference.jsonl  # written by `lmloom init`; put your own file, folder or glob here

model:
  base: distilbert/distilgpt2
  max_length: 256

train:
  max_steps: 20  # remove this to train for a whole epoch
  global_batch_size: 4
  learning_rate: 1e-4
