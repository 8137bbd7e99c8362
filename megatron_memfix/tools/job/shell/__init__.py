"""Works out which commands a bash script would run, and with which words, without running any of them."""
