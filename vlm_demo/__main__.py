import sys

from vlm_demo.cli.main import main

sys.exit(main())
