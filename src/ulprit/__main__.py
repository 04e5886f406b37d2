import sys

from ulprit._cli import main

sys.exit(main())
