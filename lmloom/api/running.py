"""`lmloom run`: the whole pipeline, as a Prefect flow."""

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lmloom.api.progress import Display
from lmloom.base.errors import LmloomError, UserError
from lmloom.base.events import Event
from lmloom.base.processes import quiet_libraries
from lmloom.base.workspace import Workspace
from lmloom.flows.service.prefect_server import prefect_api
from lmloom.flows.warm import ForkServers
from lmloom.flows.workspace import CheckedRun, check_run
from lmloom.operations.python_inputs import PythonInputs
from lmloom.params.load import flatten, load

if TYPE_CHECKING:  # Whatever is imported at the top delays the start of Prefect's server.
    from lmloom.evaluation.summary import RunResult


def run(
    project: str | Path = ".",
    *,
    params: Mapping[str, Any] | None = None,
    data: Iterable[Any] | None = None,
    name: str | None = None,
    params_file: str | Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    until: str = "publish",
    resume: bool = False,
    retrain: bool = False,
    progress: bool = True,
    verbose: bool = False,
    on_event: Callable[[Event], None] = lambda event: None,
) -> "RunResult":
    """Runs the pipeline, as `lmloom run` does, and returns what it has produced.

    `params` replaces params.yaml. `data` replaces the sources, and can hold strings, conversations or records.
    `progress=False` prints nothing, and `verbose=True` also prints details such as token ids.
    `on_event` gets every event, from another thread. On KeyboardInterrupt, training first saves a checkpoint.
    """
    root = Path(project).resolve()
    if params is not None and params_file is not None:
        raise UserError("Give either `params` or `params_file`.")
    with ExitStack() as stack:
        inputs = stack.enter_context(PythonInputs(root))
        if params is not None or data is not None:
            from lmloom.api import in_memory
        if params is not None:
            params_file = in_memory.params_file(inputs, params, data)
        elif data is not None:
            raw = load(root / (params_file or "params.yaml"), overrides)[1]
            overrides = {**flatten(overrides), "sources": in_memory.sources(inputs, raw, data)}
        options: dict[str, Any] = {"name": name, "overrides": flatten(overrides), "until": until, "resume": resume}
        # A mistake should not have to wait for Prefect to start.
        checked = check_run(Path(project), params_file=Path(params_file) if params_file else None, **options)
        options |= {"params_file": params_file and str(params_file), "retrain": retrain}
        return run_flow(checked, options, progress=progress, verbose=verbose, on_event=on_event)


def run_flow(
    checked: CheckedRun, options: dict[str, Any], *, progress: bool, verbose: bool, on_event: Callable[[Event], None]
) -> "RunResult":
    """Calls the flow with these parameters, on a Prefect server and with a display."""
    root, until, retrain = checked.workspace.project, checked.stages[-1], options.get("retrain")
    with ExitStack() as stack:
        skipped = list[str]()
        if not retrain:
            with checked.lock():
                pass  # Refused now if the workspace is in use. The flow takes the lock for good.
        quiet_libraries()
        display = Display(verbose=verbose)
        if progress:  # The display says it better. This must come before Prefect sets up its logging.
            os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")

        servers = ForkServers(root, until, has_ranks=not checked.params.cluster.ray)

        def prepare() -> None:
            stack.enter_context(servers)
            import_module("lmloom.flows.pipeline")

        def listen(event: Event) -> None:
            servers.follow(event)
            if progress:
                display.show(event if verbose else {**event, "message": event.get("headline", event["message"])})
            if event["kind"] == "skipped":
                skipped.append(event["message"])
            on_event(event)

        log = checked.workspace.state / "logs" / "prefect.log" if retrain else checked.workspace.log("prefect")
        stack.enter_context(prefect_api(log, prepare, root))
        from lmloom.evaluation.summary import RunResult
        from lmloom.flows.pipeline import listener, pipeline

        if progress:
            stack.enter_context(display)
        stack.callback(listener.reset, listener.set(listen))
        try:
            path = Path(pipeline(str(root), **options))
        except LmloomError as error:
            raise error.local or error from None
    if skipped:
        return RunResult(checked.params.name, path, {}, None, skipped[0])
    return RunResult.of(Workspace(path, root), checked.params.name, until)
