"""What runs in a user's job and knows nothing of Megatron: the budget, offload, the report and the handshake."""
