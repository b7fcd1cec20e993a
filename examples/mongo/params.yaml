# Step 2: teaches the model of pretrain.yaml to answer, from well-rated conversations, and again every night.
name: docs-bot

sources:
  chats:
    mongo:
      uri_env: MONGO_URI
      database: lmloom_example
      collection: chats
      query: {rating: {$gte: 4}}
    fields: {messages: thread}
    filters:
      - {min_turns: 2}

model:
  base: registry:docs-base  # the version that is in production

train:
  epochs: 6
  global_batch_size: 8
  learning_rate: 1e-3

retrain:
  cron: "0 3 * * *"
  min_changes: 20
