"""The measuring process: `python -m opbench.suite.pr.driver SCRATCH`, which `launch` starts."""

import json
import sys
from pathlib import Path

from opbench.harness.errors import UsageError
from opbench.suite.pr.launch import Request
from opbench.suite.signals import Interrupted, signals_raise


def main(scratch: Path) -> int:
    try:
        with signals_raise():
            from opbench.suite.pr.comparing import compare  # takes seconds, in which Ctrl-C must work too

            return compare(Request(**json.loads((scratch / "request.json").read_text())), scratch)
    except Interrupted as interruption:
        return 128 + interruption.number
    except (UsageError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
