"""The commands and their options. Each imports its work only when it runs, so that `--help` is quick."""

import getpass
import importlib
import io
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any

import click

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
_SECONDS = {"type": click.FloatRange(0), "metavar": "SECONDS"}
_PORT = {"type": click.IntRange(1, 65_535), "metavar": "PORT"}


def _all(*options: Decorator) -> Decorator:
    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def _option(*names: str, **settings: Any) -> Decorator:
    return click.option(*names, show_default=settings.pop("show_default", True), **settings)


def _login() -> str | None:
    with suppress(KeyError, OSError):  # A container's user may have no name.
        return getpass.getuser()
    return None


def _message(context: click.Context, argument: click.Parameter, text: str) -> str:
    return inputs.read_text(sys.stdin.buffer) if text == "-" else text


_address = _option("--address", metavar="HOST:PORT", help="The Temporal server.  [default: TEMPORAL_ADDRESS]")
_store = _option("--store", metavar="URL", help="The SQLite or PostgreSQL store.  [default: BIDE_STORE]")
_home = _option("--home", metavar="FOLDER", help="The embedded server's data.  [default: BIDE_HOME, else ./.bide]")
_codec = _option("--codec", metavar="MODULE:ATTR", envvar="BIDE_CODEC", show_envvar=True, help="The payload codec.")
_client = _all(
    _option("--json", "as_json", is_flag=True, help="Print one JSON object a line."), _address, _store, _home, _codec
)
_labels = _option(
    "--label",
    "labels",
    metavar="NAME=VALUE",
    multiple=True,
    callback=inputs.pairs,
    help="A label of the run. Repeatable.",
)
_user = _option("--user", "user_id", metavar="ID", help="The run's user.")
_filters = _all(
    _option("--agent", metavar="NAME", help="The run's agent."),
    _user,
    _labels,
    _option("--limit", type=click.IntRange(1), metavar="N", help="List at most N.  [default: 50, or all with --json]"),
)
_run_id = click.argument("run_id", metavar="RUN")
_answering = _all(
    _run_id,
    click.argument("interrupt_id", metavar="INTERRUPT"),
    _option("--by", metavar="NAME", default=_login, show_default="your login name", help="Who decided."),
)
_saying = _all(
    click.argument("message", callback=_message),
    _option(
        "--attach",
        type=click.Path(exists=True, dir_okay=False),
        multiple=True,
        help="An image or a document. Repeatable.",
    ),
)
_serving = _all(
    click.argument("target", metavar="MODULE:ATTR"),
    _option("--task-queue", metavar="NAME", help="The queue to take runs from.  [default: bide]"),
    _option("--drain", **_SECONDS, help="On stopping, how long running calls get.  [default: their own timeouts]"),
    _codec,
    _option(
        "--log-level", type=click.Choice(["debug", "info", "warning", "error"], case_sensitive=False), default="info"
    ),
)


@click.group(epilog=_EXIT_CODES, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="bide")
def main() -> None:
    """Run LLM agents durably on Temporal, and answer what they ask.

    Commands use the server that Temporal's environment settings name, with the store in BIDE_STORE. If none is named,
    they use the local home that `bide dev` or Engine.local() made.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def _perform(module: str, options: dict[str, Any]) -> None:
    """Run the function that has this command's name, in that module of this package."""
    from bide.cli.exits import finish

    work = getattr(importlib.import_module(f"bide.cli.{module}"), str(click.get_current_context().command.name))

    async def as_client() -> Any:
        from bide.cli.connecting import connected

        place = {
            name: options.pop(name) for name in ("address", "store", "home", "codec", "task_queue") if name in options
        }
        async with connected(**place) as engine:
            return await work(engine, **options)

    finish(as_client() if module in ("reading", "acting") else work(**options))


@main.command()
def demo() -> None:
    """Watch a refund wait for approval and survive kill -9. Needs no API key."""
    _perform("demo", {})


@main.command()
@_serving
@_home
@_option("--port", **_PORT, help="The server's port.  [default: last time's, or a free one]")
@_option("--ui-port", **_PORT, help="The Temporal UI's port.")
@_option("--inbox-port", **_PORT, help="The inbox's port.")
def dev(**options: Any) -> None:
    """Serve agents on the embedded server, with its UI and the inbox.

    MODULE is a module or the path of a .py file. ATTR is an agent, a list of them, an Engine, or a function that
    returns one of those.
    """
    _perform("serving", options)


@main.command()
@_serving
@_address
@_store
@_option("--heartbeat-timeout", **_SECONDS, help="The silence after which a worker counts as dead.  [default: 30]")
@_option("--stream-interval", **_SECONDS, help="How often streamed text is sent on.  [default: 1]")
@_option("--start-timeout", **_SECONDS, help="How long a call waits for a worker that has it.  [default: 300]")
def worker(**options: Any) -> None:
    """Serve agents on your Temporal server, until SIGTERM.

    MODULE:ATTR is as for `bide dev`. The first SIGTERM or Ctrl-C lets running calls finish, and a second does not.
    """
    _perform("serving", options)


@main.command()
@click.argument("agent")
@_saying
@_option("--id", metavar="ID", help="The run's id. The same id and input give the same run.")
@_option("--session", metavar="ID", help="The conversation to continue.")
@_option(
    "--if-busy",
    type=click.Choice(["fail", "queue", "replace"], case_sensitive=False),
    help="When another run has the session.  [default: fail]",
)
@_user
@_labels
@_option("--context", metavar="JSON", help="The run's context, for instructions and tools.")
@_option("--model", metavar="API:ID", multiple=True, help="Replaces the agent's model. Repeat it for fallbacks.")
@_option("--params", metavar="JSON", help="Generation parameters.")
@_option("--task-queue", metavar="NAME", default="bide", help="The workers' queue.")
@_option("--stream", is_flag=True, help="Let followers see replies token by token.")
@_option("--follow", "-f", is_flag=True, help="Print events to the run's end, through any pauses.")
@_option("--detach", "-d", is_flag=True, help="Print the run's id, and do not wait.")
@_client
def run(context: str | None, params: str | None, model: tuple[str, ...], **options: Any) -> None:
    """Start a run, and print its answer or what it asks.

    AGENT is the name of an agent that a worker serves. A MESSAGE of - is read from standard input.
    """
    if options["follow"] and options["detach"]:
        raise click.UsageError("Give --follow or --detach, not both.")
    options["context"] = None if context is None else inputs.parse_json(context, "--context")
    _perform("acting", {**options, "params": inputs.json_object(params, "--params"), "model": list(model) or None})


@main.command()
@_option(
    "--status", type=click.Choice(["running", "interrupted", "completed", "failed", "cancelled"], case_sensitive=False)
)
@_filters
@_client
def runs(**options: Any) -> None:
    """List runs: open ones first, then the newest."""
    _perform("reading", options)


@main.command()
@_filters
@_client
def pending(**options: Any) -> None:
    """List what is waiting for an answer."""
    _perform("reading", options)


@main.command()
@_run_id
@_option("--follow", "-f", is_flag=True, help="Go on to the run's end, and exit with 1 unless it completes.")
@_client
def show(**options: Any) -> None:
    """Print a run's transcript, with who decided what."""
    _perform("reading", options)


@main.command()
@_answering
@_option("--value", metavar="VALUE", help="The answer to a question: text if it asks for text, else JSON.")
@_option("--value-file", type=click.File("rb"), help="Read the value from a file, or with - from standard input.")
@_option("--arguments", metavar="JSON", help="The arguments to change. The others stay as shown.")
@_option("--arguments-file", type=click.File("rb"), help="Read them from a file, or with - from standard input.")
@_client
def resume(value_file: IO[bytes] | None, arguments_file: IO[bytes] | None, **options: Any) -> None:
    """Approve a call, or answer its question."""
    options["value"] = inputs.given(options["value"], value_file, "--value")
    arguments = inputs.given(options["arguments"], arguments_file, "--arguments")
    _perform("acting", {**options, "arguments": inputs.json_object(arguments, "--arguments")})


@main.command()
@_answering
@_option("--reason", help="Why. The model is told.")
@_client
def reject(**options: Any) -> None:
    """Refuse a call. The run goes on without it."""
    _perform("acting", options)


@main.command()
@_run_id
@_saying
@_client
def send(**options: Any) -> None:
    """Give a live run another message.

    A MESSAGE of - is read from standard input.
    """
    _perform("acting", options)


@main.command()
@_run_id
@_client
def cancel(**options: Any) -> None:
    """Stop a run and its subagents."""
    _perform("acting", options)


@main.command()
@_run_id
@_client
def retry(**options: Any) -> None:
    """Continue a failed run. No finished call runs again."""
    _perform("acting", options)


@main.command()
@_option("--dry-run", is_flag=True, help="Count, and delete nothing.")
@_option("--spare", **_SECONDS, default=3600, help="Keep values this recent, since their runs may be starting.")
@_client
def prune(**options: Any) -> None:
    """Delete stored values that no run or session needs any more."""
    _perform("acting", options)
