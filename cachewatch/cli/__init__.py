"""The `cachewatch` command. Its interface is the command line; nothing here is for importing."""

import gc


def main() -> None:
    gc.disable()  # until the command is loaded: imports make many objects and little garbage
    try:
        from ._main import run  # takes long enough for a Ctrl-C to arrive

        run()
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    finally:
        gc.freeze()  # or the interpreter would walk them all on its way out
