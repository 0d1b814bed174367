"""`python -m megatron_ext`, which is what `torchrun -m megatron_ext` starts."""

import sys

from megatron_ext.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
