"""The stored format of recordings. `entries` and `reading` do not import torch."""
