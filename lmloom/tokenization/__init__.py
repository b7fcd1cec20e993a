"""From records to token shards: the tokenizer, chat templates, and which tokens are trained."""
