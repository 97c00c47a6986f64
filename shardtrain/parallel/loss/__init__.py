"""The chunked loss: a head whose logits are computed a few rows at a time, where they are used."""
