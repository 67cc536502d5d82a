"""The command that checks this installation."""

from typing import Annotated

from typer import Option


def check(
    device: Annotated[
        list[str] | None, Option(help="cpu, cuda:1, ...; repeat it for more.", show_default="all")
    ] = None,
) -> None:
    """Run every kernel against float64, and time it beside plain torch."""
    from ucl_fast.diagnostics.check import check_kernels, describe_machine, list_devices
    from ucl_fast.training.context import check_device

    places = [*map(check_device, device)] if device else list_devices()
    row = "| {:20} | {:6} | {:7} | {:>7} | {:>7} | {:>9} | {:>8} | {:6} |".format
    header = row("Kernel", "Device", "Backend", "Error", "Limit", "Time", "Speed-up", "Result")
    rule = "".join(letter if letter == "|" else "-" for letter in header)
    print(*describe_machine(), "", header, rule, sep="\n")
    wrong = []
    for found in (outcome for place in places for outcome in check_kernels(place)):
        figures = (
            f"{found.error:.1e}",
            f"{found.limit:.0e}",
            f"{1e3 * found.seconds:.3f} ms",
            f"{found.plain_seconds / found.seconds:.1f}x",
        )
        verdict = "ok" if found.passed else "FAILED" if found.failure else "WRONG"
        print(row(*found[:3], *([""] * 4 if found.failure else figures), verdict), flush=True)
        if not found.passed:
            wrong.append(f"{found.kernel} on {found.device} ({found.failure or 'a wrong answer'})")
    print("\nErrors are against float64. The speed-up is over plain torch on the same device.")
    if wrong:
        raise FloatingPointError(f"these kernels did not pass: {'; '.join(wrong)}")
