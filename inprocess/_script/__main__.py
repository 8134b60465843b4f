"""The process of one rank. Its arguments are those that Python itself would get."""

import sys

from inprocess._script.script import Script
from inprocess.wrapper import ScriptWrapper


def main() -> None:
    script = Script(sys.argv[1:])
    if script.is_wrapped():
        script.run(script.new_module())
        return
    from inprocess._script.leftovers import Runs  # A wrapped script imports torch when it likes.

    runs = Runs(script)
    ScriptWrapper(finalize=lambda state: runs.forget())(runs.run)()


if __name__ == "__main__":
    main()
