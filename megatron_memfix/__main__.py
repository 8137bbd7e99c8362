import sys

from megatron_memfix.cli import main

sys.exit(main())
