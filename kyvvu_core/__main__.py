"""Where the `kyvvu` command starts."""


def main() -> None:
    try:
        # Imported here, so that Ctrl-C during the import prints no traceback either.
        from kyvvu_core.cli import app

        app(prog_name="kyvvu")
    except KeyboardInterrupt:
        raise SystemExit(130) from None


if __name__ == "__main__":
    main()
