"""The measuring process: `python -m opbench.pr.driver SCRATCH`, which `launch` starts."""

import json
import sys
from pathlib import Path

from opbench.errors import UsageError
from opbench.pr.launch import Request
from opbench.process.signals import Interrupted, signals_raise


def main(scratch: Path) -> int:
    try:
        with signals_raise():
            from opbench.pr.comparing import compare  # takes seconds, in which Ctrl-C must work too

            return compare(Request(**json.loads((scratch / "request.json").read_text())), scratch)
    except Interrupted as interruption:
        return 128 + interruption.number
    except (UsageError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
