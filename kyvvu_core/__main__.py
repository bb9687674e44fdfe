"""Where the `kyvvu` command starts."""

import gc
import io
import sys


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # What the console cannot show is escaped, as Python does on stderr.
        sys.stdout.reconfigure(errors="backslashreplace")
    gc.disable()  # Until the command is imported: see `cli._before_command`.
    try:
        # Imported here, so that Ctrl-C during the import prints no traceback either.
        from kyvvu_core.cli import app

        app(prog_name="kyvvu")
    except KeyboardInterrupt:
        raise SystemExit(130) from None


if __name__ == "__main__":
    main()
