"""What keeps an unattended project in order.

`notify` sends messages, and `results` sums a run up. `cleanup` removes what is old, and the other modules say what
it must spare: the user's own files, and whatever is still referred to.
"""
