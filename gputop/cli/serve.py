"""`gputop serve`: metrics for Prometheus."""

import argparse
import signal
import sys

from gputop.cli import complain, options
from gputop.errors import GputopError
from gputop.sources.source import Source

_GRACE_S = 5.0  # on top of the driver's deadline, before a snapshot is too old to export


def _address(text: str) -> tuple[str, int]:
    """Only an address that is spelled out leaves loopback."""
    host, _, port = text.rpartition(":")
    if not (port.isdecimal() and len(port) < 6 and int(port) < 2**16) or (":" in host and host[0] != "["):
        raise argparse.ArgumentTypeError(f"{text!r} is not an address such as 127.0.0.1:9835, [::]:9835 or 9835")
    return host.strip("[]") or "127.0.0.1", int(port)


def build_parser() -> argparse.ArgumentParser:
    parser = options.new_parser("serve", "Export this machine's GPUs for Prometheus, at /metrics.")
    parser.add_argument(
        "--listen", type=_address, default="127.0.0.1:9835", metavar="ADDRESS:PORT", help="(default %(default)s)"
    )
    origin = parser.add_mutually_exclusive_group()
    origin.add_argument("--demo", action="store_true", help="export a recording from a real GPU, labelled as such")
    origin.add_argument("--replay", metavar="FILE", help="export a recording of one host at its own pace, labelled too")
    options.add_gpu(parser)
    options.add_sampling(parser)
    return parser


def _open_source(args: argparse.Namespace) -> Source:
    from gputop.sources.live import Live
    from gputop.sources.replay import Replay, open_demo

    if args.replay is not None:
        return Replay(args.replay)
    return open_demo() if args.demo else Live(options.sampler_config(args))


def run(args: argparse.Namespace) -> int:
    try:
        from prometheus_client import CollectorRegistry, start_http_server
    except ImportError:
        remedy = f"{sys.executable} -m pip install prometheus-client"
        raise GputopError(f'serve needs the extra ".[serve]": run {remedy}') from None
    from gputop.outputs.metrics import Collector
    from gputop.sources.filters import Filter

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    collector, registry = Collector(options.sampler_config(args).timeout_s + _GRACE_S), CollectorRegistry()
    registry.register(collector)
    host, port = args.listen
    shown = f"[{host}]" if ":" in host else host
    wanted, told = Filter(args.gpu or ()), set[tuple[str, int | None]]()
    with _open_source(args) as source:
        if source.hosts_count > 1:
            raise GputopError(f"{args.replay} holds {source.hosts_count} hosts, and serve exports one")
        try:
            server, _ = start_http_server(port, host, registry)
        except (OSError, UnicodeError) as error:
            cause = getattr(error, "strerror", None) or error
            raise GputopError(f"can't listen on {shown}:{port}: {cause}; choose another with --listen") from None
        complain(f"serving http://{shown}:{server.server_port}/metrics")
        # A broken driver is something to export, not a reason to leave.
        for number, snapshot in enumerate(source):
            if number == 0:
                wanted.check(snapshot)
            collector.update(wanted.apply(snapshot))
            errors = {(error.code, error.gpu): error.message for error in snapshot.errors}
            for key in errors.keys() - told:
                complain(errors[key])
            told = set(errors)
    return 0
