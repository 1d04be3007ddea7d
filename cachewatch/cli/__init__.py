"""The `cachewatch` command. Its interface is the command line; nothing here is for importing."""


def main() -> None:
    try:
        from ._main import run  # takes long enough for a Ctrl-C to arrive

        run()
    except KeyboardInterrupt:
        raise SystemExit(130) from None
