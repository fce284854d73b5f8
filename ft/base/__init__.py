"""What every package needs. `data` and `gpt` may import this part of `ft`, and no other."""
