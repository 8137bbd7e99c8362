"""Runs the indexer and the core of sparse attention (DSA) on a tile of queries at a time.

A query's scores, its choice of keys and its term of the indexer's loss depend on no other query, so the result is
stock's. Stock holds [heads, queries, keys] scores in fp32. Here only one tile's exist, and backward makes them again.

It composes with TP, with or without sequence parallelism, and with packing and CP wherever stock's does.

`bounded` serves megatron-core from 0.19, `causal` serves 0.16 to 0.18, and `patch` chooses between them.
Shapes: S queries, N keys, B samples, H heads, D head size, K chosen keys.
"""
