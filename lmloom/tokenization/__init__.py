"""Turns records into token shards.

`tokenizer.py` loads, trains or changes a tokenizer. `chat.py` finds the answers in a rendered conversation, and
`encoder.py` makes the token ids and the mask that says which of them are trained.
"""
