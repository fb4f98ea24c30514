"""The infrastructure of every command: common flags, `--help`, logging, signal handling and the single exit point."""

import gc
import os
import signal
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from functools import partial, wraps
from typing import Any, NoReturn

import click

from sofia_py import __version__
from sofia_py.runtime.errors import SettingError, SofiaError, escape_unprintable, render_settings

Decorator = Callable[[Callable[..., Any]], Any]

_EXTRA_BY_MODULE = {"matplotlib": "plot", "PIL": "images", "cv2": "sift", "distributed": "dask", "fsspec": "dask"}
_HELD_OUT_FLAGS = "--test-file", "--test", "--validation", "--unlabeled"
_ADVANCED_FLAGS = ("--skip-lines", "--max-bad-rows", "--label-weights", "--line-buffered", "--compile", "--version")

_received_signals: list[int] = []


class _SignalExit(BaseException):
    """Unwinds the stack after a signal, so that temporary files are removed."""


def raise_signal_exit(signal_number: int, _: Any = None) -> NoReturn:
    """Record the signal, restore its default action, and raise `_SignalExit`."""
    _received_signals.append(signal_number)
    signal.signal(signal_number, signal.SIG_DFL)
    raise _SignalExit


@contextmanager
def handle_exit_signals() -> Iterator[None]:
    """On SIGINT, SIGTERM or SIGHUP, unwind the stack silently and then terminate the process with that signal.

    The signal is recorded, because the import of an extension module may replace `_SignalExit` with its own error.
    """
    exit_signals = signal.SIGINT, signal.SIGTERM, signal.SIGHUP
    handled_signals = [number for number in exit_signals if signal.getsignal(number) != signal.SIG_IGN]
    sys.unraisablehook = _handle_unraisable
    try:
        try:
            for signal_number in handled_signals:
                signal.signal(signal_number, raise_signal_exit)
            yield
        finally:
            for signal_number in handled_signals:
                signal.signal(signal_number, signal.SIG_DFL)
    finally:
        _exit_if_signalled()


def _handle_unraisable(unraisable: Any) -> None:
    """Terminate if a signal interrupted a finaliser, where Python would print the exception and continue."""
    if isinstance(unraisable.exc_value, _SignalExit):
        _exit_if_signalled()
    sys.__unraisablehook__(unraisable)


def _exit_if_signalled() -> None:
    """Terminate with any received signal, so that the parent shell also stops its loop or pipeline."""
    for signal_number in _received_signals:
        os.kill(os.getpid(), signal_number)
        os._exit(128 + signal_number)  # PID 1 in a container ignores signals that have no handler.


class _BaseCommand(click.Command):
    """A command that reports any failure as one line on standard error and an exit status."""

    def main(self, arguments: Any = None, *_: Any, **__: Any) -> NoReturn:  # type: ignore[override]
        if not sys.warnoptions:  # Library warnings are for developers, who can set PYTHONDEVMODE.
            warnings.simplefilter("ignore")
        with handle_exit_signals():
            status, message = self._run_command(arguments)
        if message:
            click.echo(render_settings(message, partial(_get_flag_name, self)), err=True)
        gc.freeze()  # Garbage collection at exit would take longer than a small job.
        sys.exit(status)

    def _run_command(self, arguments: Any) -> tuple[int, str]:
        """Run the command, and return its exit status and error message."""
        try:
            super().main(arguments, self.name, standalone_mode=False)
        except click.exceptions.NoArgsIsHelpError as error:
            return 2, error.format_message()
        except click.UsageError as error:
            return 2, f"{self.name}: {' '.join(error.format_message().split())} (see --help)"
        except SettingError as error:
            return 2, f"{self.name}: {error.message}"
        except SofiaError as error:
            return 1, error.message
        except OSError as error:
            message = f"{error.filename or self.name}: {error.strerror or error}"
            if isinstance(error, FileNotFoundError) and "://" in str(error.filename):
                message += "; a URL can only name the input or the output directory of a job with --scheduler"
            return 1, message
        except MemoryError:
            return 1, f"{self.name}: out of memory; reduce --memory, --threads or the model size"
        except Exception as error:
            module = error.name if isinstance(error, ModuleNotFoundError) else None
            if module and (extra := _EXTRA_BY_MODULE.get(module.partition(".")[0])):
                return 1, f"{self.name}: module {module} is missing; install sofia-py with the [{extra}] extra"
            if sys.warnoptions:
                raise
            description = f"{type(error).__name__}: {escape_unprintable(str(error)):.200}"
            return os.EX_SOFTWARE, f"{self.name}: internal error ({description}); set PYTHONDEVMODE=1 for a traceback"
        return 0, ""


def _get_flag_name(command: click.Command, name: str) -> str:
    """Return the flag of the setting `name`: that of this command's or a subcommand's option, or else `--name`."""
    commands = [command, *getattr(command, "commands", {}).values()]
    flags = (option.opts[0] for candidate in commands for option in candidate.params if option.name == name)
    return next(flags, "--" + name.rstrip("_").replace("_", "-"))


def _fill_kernel_cache(context: click.Context, _: Any, is_requested: bool) -> None:
    if is_requested:
        from sofia_py.runtime.jit.compiler_pool import compile_all_kernels
        from sofia_py.runtime.threads import count_available_cores

        _configure_logging(context.find_root().command_path, quiet=False)
        kernel_count, cache_directory = compile_all_kernels(count_available_cores())
        print_summary(f"{kernel_count} kernels are ready in {cache_directory}")
        context.exit()


compile_option = click.option(
    "--compile",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_fill_kernel_cache,
    help="Compile and cache the kernels of all tools, then exit.",
)


class CommandGroup(_BaseCommand, click.Group):
    """A tool with subcommands."""


class _SectionedCommand(_BaseCommand):
    """A command whose `--help` lists the options in titled sections."""

    def __init__(self, *arguments: Any, advanced_flags: str, flag_groups: dict[str, str], **attributes: Any) -> None:
        super().__init__(*arguments, **attributes)
        self.titles = [*flag_groups, "Other options" if flag_groups else "Options", "Advanced options"]
        flags_by_title = flag_groups | {self.titles[-1]: " ".join([advanced_flags, *_ADVANCED_FLAGS])}
        self.title_by_flag = {flag: title for title, flags in flags_by_title.items() for flag in flags.split()}

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {title: [] for title in self.titles}
        for option in self.get_params(ctx):
            if isinstance(option, click.Option) and (record := option.get_help_record(ctx)):
                titles = (self.title_by_flag[flag] for flag in option.opts if flag in self.title_by_flag)
                sections[next(titles, self.titles[-2])].append(record)
        for title, records in sections.items():
            with formatter.section(title):
                formatter.write_dl(records)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Reject arguments that click would silently discard, or would assign to the wrong parameter."""
        # Parse with every option repeatable, since click keeps only the last value of any other.
        parameters = [copy(parameter) for parameter in self.get_params(ctx)]
        for parameter in parameters:
            parameter.multiple = True
        parser = click.Command(self.name, params=parameters, add_help_option=False).make_parser(ctx)
        values_by_name = parser.parse_args(list(args))[0]
        for option in self.params:
            if isinstance(option, click.Option) and not option.multiple:
                first, *others = dict.fromkeys(values_by_name.get(option.name or "") or [None])
                if others:
                    flags = "/".join([option.opts[0], *option.secondary_opts])
                    raise click.UsageError(
                        f"{flags} is specified twice, as {first!r} and {others[0]!r}; expected one value."
                    )
        _reject_expanded_glob(args, values_by_name)
        return super().parse_args(ctx, args)


def _reject_expanded_glob(args: list[str], values_by_name: dict[str, Any]) -> None:
    """Raise `UsageError` if an INPUT may be the second match of a glob, as in `--test shard-*`, and be trained on."""
    inputs = values_by_name.get("inputs")
    if not isinstance(inputs, tuple) or (len(inputs) == 1 and not values_by_name.get("model_in")):
        return
    for flag, path, following in zip(args, args[1:], args[2:]):
        if _normalise_flag(flag) in _HELD_OUT_FLAGS and following in inputs:
            raise click.UsageError(
                f"{flag} takes one path, but {path} is followed by {following}; pass a directory to {flag}, "
                f"or put {following} before {flag} to train on it."
            )


def _normalise_flag(flag: str) -> str:
    """Return the flag in lower case with dashes, so that Sofia-ML's underscores and capitals match too."""
    return flag.replace("_", "-").lower()


def define_command(
    name: str, example: str, parent: Any = click, advanced_flags: str = "", flag_groups: dict[str, str] | None = None
) -> Decorator:
    """Return a decorator that makes a function a command, or a subcommand of `parent`, with the common flags.

    `--help` starts with `flag_groups` (space-separated flags by section title), and lists `advanced_flags` last.
    """

    def decorate_command(function: Callable[..., None]) -> Any:
        @click.option(
            "--threads", type=click.IntRange(1, 4096), metavar="N", help="Number of threads. [default: all cores]"
        )
        @click.option("--quiet", "-q", is_flag=True, help="Print only errors on standard error.")
        @compile_option
        @click.version_option(__version__, message="sofia-py %(version)s")
        @click.help_option("--help", "-h")
        @wraps(function)
        def run_command(threads: int | None, quiet: bool, **flags: Any) -> None:
            os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Starting unused BLAS threads would delay NumPy's import.
            # Arrow's own allocator would keep a second heap of freed memory, 40 MB or more, beside NumPy's.
            os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
            from sofia_py.io.temporary_files import open_transaction
            from sofia_py.runtime.memory import DEFAULT_MEMORY_BYTES, limit_memory
            from sofia_py.runtime.threads import use_threads

            gc.freeze()  # Otherwise later imports would make the collector scan all earlier objects.
            _configure_logging(name, quiet)
            # A trainer reserves three quarters of --memory for rows and weights.
            job_memory_bytes = flags["memory"] // 4 if "memory" in flags else DEFAULT_MEMORY_BYTES
            limit = limit_memory(job_memory_bytes, strict=False)
            try:
                with limit, use_threads(1 if flags.get("line_buffered") else threads), open_transaction():
                    function(**flags)
            except BrokenPipeError:
                raise_signal_exit(signal.SIGPIPE)

        options = run_command.__click_params__  # type: ignore[attr-defined]
        options[:] = options[-5:] + options[:-5]  # The shared flags go last in --help.
        epilog = "\b\nExample:\n" + "\n".join(f"  {line.strip()}" for line in example.strip().splitlines())
        hidden_flags = [option.opts[0] for option in options[::-1] if getattr(option, "hidden", False) and option.help]
        if hidden_flags:
            epilog = f"Table options (see csv2libsvm --help): {' '.join(hidden_flags)}\n\n{epilog}"
        settings = {"max_content_width": 100, "token_normalize_func": _normalise_flag}
        help_layout = {"advanced_flags": advanced_flags, "flag_groups": flag_groups or {}, "epilog": epilog}
        return parent.command(name, cls=_SectionedCommand, context_settings=settings, **help_layout)(run_command)

    return decorate_command


def _configure_logging(name: str, quiet: bool) -> None:
    import logging

    from sofia_py.runtime import progress

    command = click.get_current_context().command

    class StderrHandler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            message = render_settings(vars(record)["unspelled"], partial(_get_flag_name, command))
            prefix = "warning: " if record.levelno > logging.INFO else ""
            click.echo(f"{name}: {prefix}{message}", err=True)

    progress.log.handlers, progress.log.propagate = [StderrHandler()], False
    logging.lastResort = logging.NullHandler()  # The default would print library logs, such as matplotlib's.
    progress.log.setLevel(logging.ERROR if quiet else logging.INFO)
    if not quiet and os.isatty(2):
        progress.log.setLevel(progress.INTERACTIVE_LOG_LEVEL)
        progress.make_progress_bar = _make_progress_bar


def _make_progress_bar(desc: str, total: int | None, unit: str) -> Any:
    from tqdm import tqdm

    return tqdm(desc=desc, total=total, unit=unit, unit_scale=unit == "B", leave=False, delay=0.5)


def print_summary(text: str) -> None:
    """Print `text` on standard error, unless `--quiet` is given."""
    from sofia_py.runtime.progress import log

    if log.isEnabledFor(20):  # logging.INFO
        click.echo(text, err=True)


def require_input(*paths: str | None) -> None:
    """Show the usage, instead of blocking, if `paths` names no file and standard input is a terminal."""
    if not any(paths) and os.isatty(0):
        raise click.exceptions.NoArgsIsHelpError(click.get_current_context())


def check_single_stdin(*paths: str | None) -> None:
    """Raise SettingError if more than one of `paths` is `-`."""
    if paths.count("-") > 1:
        raise SettingError(f"at most one input can be standard input (-), got {paths.count('-')}")
