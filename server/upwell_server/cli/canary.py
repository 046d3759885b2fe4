"""`upwell canary`. The gateway does the judging; this starts it and reports on it."""

import os
import sys
import time
from typing import Annotated, Any

import httpx
import typer

from upwell_server.cli.engine_flags import with_flags
from upwell_server.gateway.canary.state import Plan
from upwell_server.gateway.settings import ADMIN_KEY_VARIABLE, CANARY_PATH, DEFAULT_PORT

ROLLED_BACK = 3
"""The exit code. 1 is an error, and 2 a wrong flag."""
POLL_SECONDS = 0.5
PATIENCE_SECONDS = 120
"""For a gateway that restarts while its canary is followed."""
DEFAULT_STEPS = ",".join(f"{step:g}" for step in Plan.steps)

Report = dict[str, Any]


class _Away(Exception):
    """The gateway, or the store of its state, may be back later."""


def _percentages(steps: str) -> tuple[float, ...]:
    try:
        return tuple(float(step.strip().removesuffix("%")) for step in steps.split(","))
    except ValueError:
        raise typer.BadParameter(f"must be like {DEFAULT_STEPS}", param_hint="--steps") from None


@with_flags(Plan, "plan", "Judging")
def command(
    plan: dict[str, Any],
    variant: Annotated[
        str | None, typer.Argument(help="The variant to move to. Without one, follow the latest canary.")
    ] = None,
    replaces: Annotated[
        str | None, typer.Option(help="The variant to take traffic from, if several have some.")
    ] = None,
    gateway: Annotated[str, typer.Option(help="The gateway's URL.")] = f"http://127.0.0.1:{DEFAULT_PORT}",
    roll_back: Annotated[
        bool, typer.Option("--roll-back", help="End the running canary, or undo the latest promotion.")
    ] = False,
    *,
    steps: Annotated[
        Any,
        typer.Option(
            help="Rising percentages of the traffic.",
            parser=_percentages,
            metavar="TEXT",
            rich_help_panel="Judging",
        ),
    ] = DEFAULT_STEPS,
) -> None:
    """Move a gateway's traffic to a new variant in judged steps. Needs its key in $UPWELL_ADMIN_KEY."""
    if variant is not None and roll_back:
        sys.exit("upwell: --roll-back takes no variant: it acts on the latest canary")
    url, headers = gateway.rstrip("/") + CANARY_PATH, {"Authorization": f"Bearer {_admin_key()}"}
    try:
        with httpx.Client(headers=headers, timeout=30, trust_env=False) as http:
            if variant is None:
                report = _call(http, "DELETE" if roll_back else "GET", url)
            else:
                report = _call(http, "POST", url, {"variant": variant, "replaces": replaces} | plan)
            report = _follow(http, url, report)
    except _Away as error:
        sys.exit(f"upwell: {error}")
    except KeyboardInterrupt:
        print("\nThe canary goes on. `upwell canary` follows it, and --roll-back ends it.", file=sys.stderr)
        raise
    _print_outcome(report)
    if not roll_back and report["canary"] and report["canary"]["status"] == "rolled_back":
        raise typer.Exit(ROLLED_BACK)


def _admin_key() -> str:
    key = os.environ.get(ADMIN_KEY_VARIABLE, "").split(",")[0].strip()
    if not (key and key.isascii() and key.isprintable()):
        sys.exit(f"upwell: set ${ADMIN_KEY_VARIABLE} to the gateway's admin key")
    return key


def _call(http: httpx.Client, method: str, url: str, body: Report | None = None) -> Report:
    try:
        response = http.request(method, url, json=body)
    except (httpx.InvalidURL, httpx.UnsupportedProtocol):
        sys.exit(f"upwell: --gateway must look like http://host:{DEFAULT_PORT}")
    except httpx.HTTPError as error:
        raise _Away(f"no answer from {url}: {error}") from None
    try:
        report = dict(response.json())
    except (TypeError, ValueError):
        report = {}
    if response.is_success and "canary" in report:
        return report
    problem = report.get("error") or f"{url} answered {response.status_code}; is it Upwell's gateway?"
    if response.is_server_error:
        raise _Away(problem)
    sys.exit(f"upwell: {problem}")


def _follow(http: httpx.Client, url: str, report: Report) -> Report:
    """Prints each step as it begins and as it ends, until the canary does."""
    first, begun, ended, heard = report["canary"], 0, 0, time.monotonic()
    while canary := report["canary"]:
        if canary["id"] != first["id"]:
            sys.exit("upwell: this canary has ended and another has begun; the gateway's log says how")
        steps, is_running = canary["plan"]["steps"], canary["status"] == "running"
        for index, tally in enumerate(canary["tallies"]):
            if index == begun:
                begun += 1
                share = f"{steps[index]:g}% of {canary['replaces']}'s traffic"
                print(f"Step {begun} of {len(steps)}: {canary['variant']} gets {share}", flush=True)
            if index == ended and (index + 1 < len(canary["tallies"]) or not is_running):
                ended += 1
                print("  {requests} requests, {errors} failed, {slow} slow".format(**tally), flush=True)
        if not is_running:
            break
        time.sleep(POLL_SECONDS)
        try:
            report, heard = _call(http, "GET", url), time.monotonic()
        except _Away:
            if time.monotonic() - heard > PATIENCE_SECONDS:
                raise
    if first and not canary:
        sys.exit("upwell: the gateway no longer knows this canary; its stored state was lost")
    return report


def _print_outcome(report: Report) -> None:
    if not (canary := report["canary"]):
        print("There has been no canary.")
    elif canary["status"] == "promoted":
        print(f"Promoted: {canary['variant']} has replaced {canary['replaces']}.")
    else:
        print(f"Rolled back to {canary['replaces']}: {canary['reason']}.")
    for route in report["routes"]:
        limit, total = route["max_prompt_characters"], sum(route["split"].values())
        shares = ", ".join(f"{name} {100 * weight / total:.3g}%" for name, weight in route["split"].items())
        print(f"  {route['model']}{f' up to {limit} characters' if limit else ''}: {shares}")
