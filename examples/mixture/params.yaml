# A new GPT-2 with BERT's multilingual tokenizer, on weighted Chinese and English corpora. README.md has the steps.
name: mixture

sources:
  weather: {path: data/made-up-weather.txt, format: lines}
  cooking: {path: data/made-up-cooking.txt, format: lines}
  english: {path: data/python-reference.jsonl}

model:
  scratch: tiny  # suits the samples; with real corpora, try `small`
  max_length: 128

tokenize:
  tokenizer: google-bert/bert-base-multilingual-cased  # or your own vocab.txt

train:
  mixture: {weather: 2, cooking: 1, english: 1}  # shares of the tokens, whatever the corpora's sizes
  strategy: ddp  # one process for each GPU
  precision: auto  # mixed precision on a GPU, and fp32 on CPU
  global_batch_size: 16
  micro_batch_size: 4  # a step's other rows are accumulated
  max_steps: 40
  learning_rate: 3e-3
  validation: {steps: 20, max_rows: 32}
  samples: {prompts: [今天北京]}
  trackers: [tensorboard]
