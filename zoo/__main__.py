import sys

from zoo.commands import main

sys.exit(main(sys.argv[1:]))
