import sys

from megatron_memfix.tools.cli import main

sys.exit(main())
