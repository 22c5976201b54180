"""The program's entry point: it runs a command, and turns errors and warnings into messages and exit statuses."""

import atexit
import gc
import io
import logging
import os
import sys
import warnings

from pmjax.cli.commands import app
from pmjax.files.user_code import locate_user_error
from pmjax.util.errors import InputError

_INPUT_ERROR_STATUS = 2
_INTERRUPTED_STATUS = 130


def main(arguments: list[str] | None = None) -> None:
    """Run a command and exit with 0, 1 for failed runs or a system error, 2 for invalid input, or 130 after Ctrl-C.

    Invalid input is an `InputError`, or a `ValueError` from the user's code. Other exceptions keep their traceback.
    """
    atexit.register(gc.freeze)  # garbage collection of JAX's objects at exit takes half a second
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the default of standard error
    handler = logging.StreamHandler()
    logger = logging.getLogger("pmjax")
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    show_warning = warnings.showwarning
    warnings.showwarning = lambda message, *_, **__: print(f"Warning: {message}", file=sys.stderr)
    try:
        app(arguments, prog_name="pmjax")
    except SystemExit as system_exit:
        if system_exit.code == _INTERRUPTED_STATUS:
            print("Interrupted.", file=sys.stderr, flush=True)
            if arguments is None:  # the process is pmjax's own, and a normal exit would wait for any compiling thread
                sys.stdout.flush()
                os._exit(_INTERRUPTED_STATUS)
        raise
    except InputError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(_INPUT_ERROR_STATUS)
    except ValueError as error:
        location = locate_user_error(error)
        if location is None:
            raise
        print(f"Error: {error} ({location})", file=sys.stderr)
        sys.exit(_INPUT_ERROR_STATUS)
    except OSError as error:
        sys.exit(f"Error: {error.filename}: {error.strerror}." if error.filename else f"Error: {error}")
    except MemoryError:
        sys.exit("Error: out of memory. Use fewer seeds, checkpoints or recorded quantities.")
    finally:
        warnings.showwarning = show_warning
        logger.removeHandler(handler)
