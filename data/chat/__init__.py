"""`data=chat`: from conversations to packed sequences, in which the assistant's turns are targets.

conversations.py  The shapes in which conversations are published.
template.py       Turns a conversation into ids, and finds its targets.
packing.py        Fills sequences with whole conversations.
preparing.py      Writes those sequences as a corpus.
"""
