"""`ckptsvc serve`."""

from argparse import SUPPRESS, Namespace
from functools import partial

from . import arguments


def register(commands: arguments.Commands) -> None:
    parser = commands.add("serve", _serve, "Serve every checkpoint under some folders over HTTP.", "runs")
    parser.epilog = (
        f"{parser.epilog}. Each option can be an environment variable instead: CKPTSVC_DATA_DIR for --data-dir."
    )
    parser.add_argument("roots", nargs="*", metavar="ROOT", help="a folder or bucket URL with checkpoints at any depth")

    # SUPPRESS leaves out a flag that was not given, so that its environment variable or its default applies.
    add = partial(parser.add_argument_group("listening and access").add_argument, default=SUPPRESS)
    add("--host", help="the address to listen on (default: 127.0.0.1)")
    add("--port", help="the port, or 0 for a free one (default: 8000)")
    add("--token", action="append", help="a bearer token that may read and run jobs; repeatable")
    add("--read-token", action="append", metavar="TOKEN", help="a bearer token that may only read; repeatable")
    add("--allow-unauthenticated", action="store_true", help="listen beyond loopback without any token")
    add(
        "--allowed-host",
        action="append",
        metavar="NAME",
        help="without tokens, also accept this Host header; repeatable",
    )

    add = partial(parser.add_argument_group("jobs").add_argument, default=SUPPRESS)
    add("--data-dir", metavar="DIR", help="where job records are kept (default: under ~/.local/state/ckptsvc)")
    add("--output-root", metavar="DIR", help="a folder or bucket URL for outputs (default: DATA_DIR/outputs)")
    add("--workers", metavar="N", help="checkpoints to convert at once (default: 2)")
    add("--max-jobs", metavar="N", help="unfinished jobs, above which the server answers 429 (default: 100)")
    add("--scheduler", metavar="ADDRESS", help="spread each conversion over this Dask cluster")

    add = partial(parser.add_argument_group("downloads").add_argument, default=SUPPRESS)
    add("--max-downloads", metavar="N", help="downloads at once, above which the server answers 503 (default: 128)")
    add(
        "--stall-timeout", metavar="SECONDS", help="disconnect a client that reads nothing for this long (default: 120)"
    )


def _serve(args: Namespace) -> None:
    from ..service import server, settings

    server.run(settings.load({name: value for name, value in vars(args).items() if value != []}))
