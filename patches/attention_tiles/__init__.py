"""Runs attention's projections in tiles of tokens, and its core in groups of heads, when a whole layer would not fit.

Attention has three stages. The first projects each token alone, with its norms and rotary. The core treats each head
alone. The last projects each token alone again. So the result is stock's, and only dropout in adapters draws other
masks. Backward recomputes the tiles of the outer stages. The core keeps its graph, and gets no extra pass.

Each group of heads has tensors of its own, so autograd frees a group's inputs as soon as it has made their gradients.
The stages call the module's own `forward`, with its other stages hidden, so they follow upstream's arithmetic.

It composes with TP, with or without sequence parallelism, and with CP, whose ring or all-to-all runs once per group.

Sparse attention is another case, which `sparse` covers.
"""
