import sys

from benchmarks.accelerator.command import main

sys.exit(main(sys.argv[1:]))
