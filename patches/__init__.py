"""The only code that alters Megatron, mcore-bridge or swift. `install` hooks one module a patch."""
