"""`memfix trace`: one rank of the full-size job, run through the real ms-swift stack without weights or peers."""
