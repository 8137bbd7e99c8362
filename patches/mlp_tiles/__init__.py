"""Runs dense MLPs and shared experts on a tile of tokens at a time, when a whole layer would not fit.

An MLP treats each token alone, so the result is stock's. Only dropout in its adapters draws other masks. Backward
recomputes each tile. Under full recompute that adds no third forward pass, since the layer's recompute skips the MLP.

It composes with TP, with or without sequence parallelism: each tile is gathered and scattered as the whole would be.
CP and EP do not reach these modules.

Two other tensors would outgrow a tiled layer, and are cut here too: see `embedding` and `warm_up`.
"""
