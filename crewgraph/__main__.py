import sys

from crewgraph.cli import main

sys.exit(main())
