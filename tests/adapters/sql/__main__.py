import sys

from tests.adapters.sql.suite import main

main(*sys.argv[1:])
