"""`sweep`: measure accuracy, placement and latency, case by case, on the emulator or a device."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

import onnx_ir as ir

from qdqsel import progress
from qdqsel.errors import QdqselError, gist, public
from qdqsel.files import StrPath, make_folder
from qdqsel.options import Options
from qdqsel.pipeline.opening import open_job
from qdqsel.pipeline.settings import read_settings
from qdqsel.report.html import sweep_page
from qdqsel.sweeps import results
from qdqsel.sweeps.cases import Case, built_in_cases
from qdqsel.sweeps.measure import ERROR, Task, UserModel, run_task
from qdqsel.sweeps.runners import runner_for, target_at
from qdqsel.writing import check_output, write_text

_MOST_JOBS = 8  # each holds a compiler, which can take a gigabyte
_ABOUT_A_MODEL = ("data", "shape", "freeze", "state", "bucket", "from_", "to", "keep_float", "keep_cpu")


@public
def sweep(
    models: Sequence[StrPath] = (),
    *,
    out: StrPath,
    k: str = "",
    on: str = "emulator",
    jobs: int | None = None,
    timeout: float = 600,
    dask: str | None = None,
    executor: Executor | None = None,
    **options: Unpack[Options],
) -> list[dict[str, Any]]:
    """Measure accuracy, placement and latency, and return a row for each case.

    Args:
        models: Your own. Without any, the built-in cases run.
        out: The folder for the results. Cases that it already holds are not run again.
        k: Only the cases with this in their name.
        on: "emulator", "local", "ssh:HOST", "adb" or "adb:SERIAL".
        jobs: How many cases run at a time.
        timeout: For one case, in seconds.
        dask: The address of a Dask scheduler to spread the cases over.
        executor: Any other executor to run them on.
        **options: Those of `Options`.

    Raises:
        QdqselError: An option is wrong, or the place cannot be reached. A case that fails is only a row.
    """
    settings, paths = read_settings(options), [models] if isinstance(models, str | os.PathLike) else list(models)
    runner_for(on, timeout)
    if timeout <= 0 or (jobs is not None and jobs < 1):
        raise QdqselError("--timeout and --jobs must be above zero.")
    for name in (name for name in _ABOUT_A_MODEL if not paths and options.get(name) is not None):
        raise QdqselError(f"--{name.strip('_').replace('_', '-')} is about a model. Name one.")
    listed: list[Case | UserModel] = [_user_model(path, options) for path in paths] or list(built_in_cases())
    if not (cases := [case for case in listed if k.lower() in case.name.lower()]):
        raise QdqselError(f"No case has {k!r} in its name. Names are like {listed[0].name}.")
    if not (dask or executor) or on.startswith("adb"):
        settings = replace(settings, target=target_at(on, options.get("arch"), options.get("soc"), timeout))
    tasks = [Task(case, settings, on, timeout) for case in cases]
    folder = make_folder(out)
    check_output(folder / "tolerances.toml", options.get("tolerances"))
    rows = results.load(folder)
    pending = [task for task in tasks if rows.get(task.key, {"status": ERROR})["status"] == ERROR]
    workers = jobs or (
        min(os.cpu_count() or 1, _MOST_JOBS) if on == "emulator" else 1
    )  # a device's timings need it alone
    with _executor(executor, dask, workers) as pool:
        futures = {pool.submit(run_task, task): task for task in pending}
        try:
            for future in progress.track(as_completed(futures), "Sweeping", len(futures)):
                task, error = futures[future], future.exception()
                rows[task.key] = task.row(ERROR, f"{type(error).__name__}: {gist(error)}") if error else future.result()
                results.save(folder, rows.values())
        finally:
            for future in futures:
                future.cancel()
    chosen = {task.key: rows.pop(task.key) for task in tasks if task.key in rows}
    everything = [*rows.values(), *chosen.values()]
    results.save(folder, everything)
    results.save_table(folder, settings.table, everything)
    write_text(folder / "report.html", sweep_page(everything))
    return list(chosen.values())


def _user_model(path: StrPath, options: Options) -> UserModel:
    job = open_job(path, options)
    feeds = job.feeds()
    ir.external_data.load_to_model(job.original)
    try:
        model = ir.to_proto(job.original).SerializeToString()
    except Exception as error:  # protobuf's errors differ between its backends
        raise QdqselError(f"{path} cannot be sent to a runner ({gist(error)}). Sweep a part under 2 GB.") from None
    return UserModel(Path(path).name, model, feeds, job.samples is not None, dict(job.state), job.kept)


@contextmanager
def _executor(given: Executor | None, dask: str | None, workers: int) -> Iterator[Executor]:
    if given is not None:
        yield given
    elif dask is None:
        with ThreadPoolExecutor(workers) as pool:  # the backend's own processes do the work
            yield pool
    else:
        try:
            from distributed import Client

            client = Client(dask, timeout=20)
        except ImportError:
            raise QdqselError("--dask needs the `dask` extra. Run `pip install distributed`.") from None
        except (OSError, ValueError) as error:
            raise QdqselError(f"No Dask scheduler answers at {dask}: {gist(error, 120)}. Check the address.") from None
        with client:
            yield client.get_executor(pure=False)
