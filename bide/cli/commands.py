"""The commands and their options. Each imports its work only when it runs, so that `--help` is quick."""

import gc
import getpass
import io
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any

import click
from click import option

from bide.cli import inputs

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

_EXIT_CODES = """\b
Exit codes:
  0  done
  1  the run failed or was cancelled
  2  a mistake in the command, its input or the settings
  3  the run is waiting for an answer
  4  refused: no such run, someone answered first, or the run's state forbids it
  5  Temporal or the store cannot be reached
"""
_HELP = {"help_option_names": ["-h", "--help"], "max_content_width": 110, "show_default": True}
_SECONDS: dict[str, Any] = {"type": click.FloatRange(0), "metavar": "SECONDS"}
_PORT: dict[str, Any] = {"type": click.IntRange(1, 65_535), "metavar": "PORT"}


def _all(*options: Decorator) -> Decorator:
    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        for each in reversed(options):
            command = each(command)
        return command

    return decorate


def _login() -> str | None:
    with suppress(KeyError, OSError):  # A container's user may have no name.
        return getpass.getuser()
    return None


def _message(context: click.Context, argument: click.Parameter, text: str) -> str:
    return inputs.read_text(sys.stdin.buffer) if text == "-" else text


_address = option("--address", metavar="HOST:PORT", help="The Temporal server.  [default: TEMPORAL_ADDRESS]")
_store = option("--store", metavar="URL", help="The SQLite or PostgreSQL store.  [default: BIDE_STORE]")
_home = option("--home", metavar="FOLDER", help="The embedded server's data.  [default: BIDE_HOME, else ./.bide]")
_codec = option("--codec", metavar="MODULE:ATTR", envvar="BIDE_CODEC", show_envvar=True, help="The payload codec.")
_client = _all(
    option("--json", "as_json", is_flag=True, help="Print one JSON object a line."), _address, _store, _home, _codec
)
_labels = option(
    "--label",
    "labels",
    metavar="NAME=VALUE",
    multiple=True,
    callback=inputs.pairs,
    help="A label of the run. Repeatable.",
)
_user = option("--user", "user_id", metavar="ID", help="The run's user.")
_filters = _all(
    option("--agent", metavar="NAME", help="The run's agent."),
    _user,
    _labels,
    option("--limit", type=click.IntRange(1), metavar="N", help="List at most N.  [default: 50, or all with --json]"),
)
_run_id = click.argument("run_id", metavar="RUN")
_answering = _all(
    _run_id,
    click.argument("interrupt_id", metavar="INTERRUPT"),
    option("--by", metavar="NAME", default=_login, show_default="your login name", help="Who decided."),
)
_saying = _all(
    click.argument("message", callback=_message),
    option(
        "--attach",
        type=click.Path(exists=True, dir_okay=False),
        multiple=True,
        help="An image or a document. Repeatable.",
    ),
)
_serving = _all(
    click.argument("target", metavar="MODULE:ATTR"),
    option("--task-queue", metavar="NAME", help="The queue to take runs from.  [default: bide]"),
    option("--drain", **_SECONDS, help="On stopping, how long running calls get.  [default: their own timeouts]"),
    _codec,
    option(
        "--log-level", type=click.Choice(["debug", "info", "warning", "error"], case_sensitive=False), default="info"
    ),
)


@click.group(epilog=_EXIT_CODES, context_settings=_HELP)
@click.version_option(package_name="bide")
def main() -> None:
    """Run LLM agents durably on Temporal, and answer what they ask.

    Commands use the server that Temporal's environment settings name, with the store in BIDE_STORE. If none is named,
    they use the local home that `bide dev` or Engine.local() made.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    gc.disable()  # Imports leave no garbage. `finish` turns it on again, once they are over.


@main.command()
def demo() -> None:
    """Watch a refund wait for approval and survive kill -9. Needs no API key."""
    from bide.cli import demo, exits

    exits.finish(demo.demo())


@main.command()
@_serving
@_home
@option("--port", **_PORT, help="The server's port.  [default: last time's, or a free one]")
@option("--ui-port", **_PORT, help="The Temporal UI's port.")
@option("--inbox-port", **_PORT, help="The inbox's port.")
def dev(**options: Any) -> None:
    """Serve agents on the embedded server, with its UI and the inbox.

    MODULE is a module or the path of a .py file. ATTR is an agent, a list of them, an Engine, or a function that
    returns one of those.
    """
    from bide.cli import exits, serving

    exits.finish(serving.dev(**options))


@main.command()
@_serving
@_address
@_store
@option("--heartbeat-timeout", **_SECONDS, help="The silence after which a worker counts as dead.  [default: 30]")
@option("--stream-interval", **_SECONDS, help="How often streamed text is sent on.  [default: 1]")
@option("--start-timeout", **_SECONDS, help="How long a call waits for a worker that has it.  [default: 300]")
def worker(**options: Any) -> None:
    """Serve agents on your Temporal server, until SIGTERM.

    MODULE:ATTR is as for `bide dev`. The first SIGTERM or Ctrl-C lets running calls finish, and a second does not.
    """
    from bide.cli import exits, serving

    exits.finish(serving.worker(**options))


@main.command()
@click.argument("agent")
@_saying
@option("--id", metavar="ID", help="The run's id. The same id and input give the same run.")
@option("--session", metavar="ID", help="The conversation to continue.")
@option(
    "--if-busy",
    type=click.Choice(["fail", "queue", "replace"], case_sensitive=False),
    help="When another run has the session.  [default: fail]",
)
@_user
@_labels
@option("--context", metavar="JSON", help="The run's context, for instructions and tools.")
@option("--model", metavar="API:ID", multiple=True, help="Replaces the agent's model. Repeat it for fallbacks.")
@option("--params", metavar="JSON", help="Generation parameters.")
@option("--task-queue", metavar="NAME", default="bide", help="The workers' queue.")
@option("--stream", is_flag=True, help="Let followers see replies token by token.")
@option("--follow", "-f", is_flag=True, help="Print events to the run's end, through any pauses.")
@option("--detach", "-d", is_flag=True, help="Print the run's id, and do not wait.")
@_client
def run(context: str | None, params: str | None, model: tuple[str, ...], **options: Any) -> None:
    """Start a run, and print its answer or what it asks.

    AGENT is the name of an agent that a worker serves. A MESSAGE of - is read from standard input.
    """
    from bide.cli import acting, connecting

    if options["follow"] and options["detach"]:
        raise click.UsageError("Give --follow or --detach, not both.")
    options["context"] = None if context is None else inputs.parse_json(context, "--context")
    options["params"], options["model"] = inputs.json_object(params, "--params"), list(model) or None
    connecting.as_client(acting.run, **options)


@main.command()
@option(
    "--status", type=click.Choice(["running", "interrupted", "completed", "failed", "cancelled"], case_sensitive=False)
)
@_filters
@_client
def runs(**options: Any) -> None:
    """List runs: open ones first, then the newest."""
    from bide.cli import connecting, reading

    connecting.as_client(reading.runs, **options)


@main.command()
@_filters
@_client
def pending(**options: Any) -> None:
    """List what is waiting for an answer."""
    from bide.cli import connecting, reading

    connecting.as_client(reading.pending, **options)


@main.command()
@_run_id
@option("--follow", "-f", is_flag=True, help="Go on to the run's end, and exit with 1 unless it completes.")
@_client
def show(**options: Any) -> None:
    """Print a run's transcript, with who decided what."""
    from bide.cli import connecting, reading

    connecting.as_client(reading.show, **options)


@main.command()
@_answering
@option("--value", metavar="VALUE", help="The answer to a question: text if it asks for text, else JSON.")
@option("--value-file", type=click.File("rb"), help="Read the value from a file, or with - from standard input.")
@option("--arguments", metavar="JSON", help="The arguments to change. The others stay as shown.")
@option("--arguments-file", type=click.File("rb"), help="Read them from a file, or with - from standard input.")
@_client
def resume(value_file: IO[bytes] | None, arguments_file: IO[bytes] | None, **options: Any) -> None:
    """Approve a call, or answer its question."""
    from bide.cli import acting, connecting

    options["value"] = inputs.given(options["value"], value_file, "--value")
    options["arguments"] = inputs.given(options["arguments"], arguments_file, "--arguments")
    inputs.json_object(options["arguments"], "--arguments")  # A mistake is told before any server is asked.
    connecting.as_client(acting.resume, **options)


@main.command()
@_answering
@option("--reason", help="Why. The model is told.")
@_client
def reject(**options: Any) -> None:
    """Refuse a call. The run goes on without it."""
    from bide.cli import acting, connecting

    connecting.as_client(acting.reject, **options)


@main.command()
@_run_id
@_saying
@_client
def send(**options: Any) -> None:
    """Give a live run another message.

    A MESSAGE of - is read from standard input.
    """
    from bide.cli import acting, connecting

    connecting.as_client(acting.send, **options)


@main.command()
@_run_id
@_client
def cancel(**options: Any) -> None:
    """Stop a run and its subagents."""
    from bide.cli import acting, connecting

    connecting.as_client(acting.cancel, **options)


@main.command()
@_run_id
@_client
def retry(**options: Any) -> None:
    """Continue a failed run. No finished call runs again."""
    from bide.cli import acting, connecting

    connecting.as_client(acting.retry, **options)


@main.command()
@option("--dry-run", is_flag=True, help="Count, and delete nothing.")
@option("--spare", **_SECONDS, default=3600, help="Keep values this recent, since their runs may be starting.")
@_client
def prune(**options: Any) -> None:
    """Delete stored values that no run or session needs any more."""
    from bide.cli import acting, connecting

    connecting.as_client(acting.prune, **options)
