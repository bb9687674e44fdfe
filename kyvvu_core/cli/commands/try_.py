"""`kyvvu try`: judging one path offline."""

from pathlib import Path
from typing import Annotated

from typer import Option

from kyvvu_core.cli import trial_marker
from kyvvu_core.cli.options import AsJson, manifest_option
from kyvvu_core.cli.terminal import fail, print_json, say, warn
from kyvvu_core.cli.trial_report import print_report, summary
from kyvvu_core.loading.settings import Settings, read_environment
from kyvvu_core.policies.effects import MODES
from kyvvu_core.policies.manifest import BASELINE
from kyvvu_core.trial.hints import unknown_class, unresolved_paths
from kyvvu_core.trial.loaded_policies import LoadedPolicies
from kyvvu_core.trial.run import Trial, engine_step, implied_start
from kyvvu_core.trial.steps_file import load_steps
from kyvvu_core.vocabulary.behavior import Environment
from kyvvu_core.vocabulary.errors import KyvvuError, TaskStateError

DEMO = Path(__file__).parents[2] / "trial" / "demo.yaml"


def try_(
    manifest: Annotated[
        list[str] | None, manifest_option("A path or a bundled name. Default: the baseline.")
    ] = None,
    steps: Annotated[
        str | None, Option(help="YAML file describing your own behaviour path.")
    ] = None,
    as_json: AsJson = False,
    record_trial: Annotated[
        bool,
        Option(
            "--record-trial",
            help="Opt in to a local trial marker in ~/.kyvvu. Off by default; sent nowhere.",
        ),
    ] = False,
    forget_trial: Annotated[
        bool, Option("--forget-trial", help="Delete the local trial marker and exit.")
    ] = False,
) -> None:
    """Enforce policies offline — no account, no API key, no network."""
    if forget_trial:
        existed = trial_marker.forget()
        return say("Deleted the trial marker." if existed else "No trial marker to delete.")
    settings = Settings(read_environment())
    environment = settings.choice("environment", None, Environment, "production")
    path = load_steps(DEMO if steps is None else steps)
    mode = settings.choice("mode", None, MODES, "enforce")
    trial = Trial(LoadedPolicies.from_files(manifest or BASELINE, mode), path, environment)
    try:
        decisions = trial.run()
    except TaskStateError as error:
        fail(f"Steps file cannot run: {steps}\n  - {error}")

    fields = summary(trial, decisions, manifest)
    warnings = list(unknown_class(path.agent.risk_classification))
    if as_json:
        print_json({**fields, "warnings": fields["warnings"] + warnings})
    else:
        print_report(trial, decisions, fields, steps or "bundled demo path")
    if manifest:
        taken = [implied_start(trial.context), *map(engine_step, path.steps)]
        warnings += unresolved_paths(trial.program.policies, taken)
    for warning in warnings:
        warn(warning)
    if fields["load_state"] == "none_configured":
        source = f"source: {fields['policy_source_detail']}; state={fields['load_state']}"
        fail(f"no policy is in effect ({source}), so nothing is enforced.")
    if record_trial:
        try:
            trial_marker.record(fields["policy_source"], fields["counts"])
        except (KyvvuError, OSError) as error:
            warn(f"The trial marker was not written: {error}")
