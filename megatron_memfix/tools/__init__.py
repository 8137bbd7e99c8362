"""The `memfix` command, and the stand-in and parity runs behind it. A job never imports any of this."""
