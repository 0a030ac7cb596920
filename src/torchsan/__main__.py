import sys

from torchsan.cli import main

sys.exit(main())
