"""The scoreboard's command. The package of the same name, beside this file, does the work."""

import sys

if __name__ == "__main__":
    from scoreboard.__main__ import main

    sys.exit(main())
