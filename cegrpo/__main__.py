import sys

from cegrpo.cli.main import main

sys.exit(main())
