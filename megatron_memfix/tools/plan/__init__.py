"""`memfix plan`: whether a job fits, from a closed-form memory model. Nothing here imports torch."""
