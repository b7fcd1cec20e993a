# Step 1: a new GPT-2 with its own BPE tokenizer, on the published pages of two collections.
name: docs-base

sources:
  pages:
    mongo:
      uri_env: MONGO_URI
      database: lmloom_example
      collection: [pages, archived_pages]
      query: {status: published}
    fields: {text: body}
    filters:
      - {min_chars: 200}
      - {redact: [email, phone]}

model:
  scratch: tiny  # suits the sample; with real data, try `half` or `small`
  max_length: 256

tokenize:
  tokenizer: train
  vocab_size: 2048

train:
  deepspeed: {config: ds_config.json}  # the batch size, optimizer and schedule come from there
  epochs: 6
