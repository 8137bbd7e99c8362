"""Keeps the CUDA allocator's cache from taking room that the job needs. No tensor's value depends on it.

Expandable segments let tensors of ever new sizes reuse the same memory. NCCL allocates outside torch when it first
uses a communicator, and fails if torch's cache has filled the card, so the cache is handed back at those moments.
Before torch 2.8, NCCL also keeps each collective's buffers from reuse until the device has caught up with the host.
"""
