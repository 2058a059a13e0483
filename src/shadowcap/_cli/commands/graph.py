"""`shadowcap graph`: prints the call graph, or a capture policy for part of it."""

import click

from shadowcap._cli.options import app_dir_option, app_option
from shadowcap._cli.output import ExitCode, escape_for_stdout, print_error


@click.command()
@click.argument("captures", nargs=-1)
@app_option(required=False)
@app_dir_option
@click.option("--start", metavar="PATTERN", multiple=True, help="Start at matching nodes; repeatable.")
@click.option("--depth", type=click.IntRange(0), help="The maximum number of edges from a start node.")
@click.option("--exclude", metavar="PATTERN", multiple=True, help="Exclude matching nodes; repeatable.")
@click.option(
    "--format",
    "output_format",
    type=click.Choice(["text", "json", "dot", "policy"]),
    default="text",
    help="policy prints a TOML capture policy for the selected subgraph.",
)
def graph(
    captures: tuple[str, ...],
    app: str | None,
    app_dir: str,
    start: tuple[str, ...],
    depth: int | None,
    exclude: tuple[str, ...],
    output_format: str,
) -> ExitCode:
    """Show which entry points reach which resources and operations.

    It reads journals, and with --app the ports and entry points that the application declares. A pattern
    matches an entry point, a resource or resource.operation.
    """
    from shadowcap._tools.graph import Subgraph, build_graph, format_dot, format_json, format_text

    if not captures and app is None:
        raise click.UsageError("Pass journals, --app, or both.")
    full_graph = build_graph(captures, app, app_dir)
    if not full_graph.nodes:
        print_error("there are no runs, calls or declared ports to show")
        return ExitCode.UNDECIDED
    subgraph = Subgraph(full_graph, start, depth, exclude)
    blind_spots = list(subgraph.find_blind_spots())
    if output_format == "policy":
        click.echo(subgraph.build_policy().to_toml().encode(), nl=False)
        for blind_spot in blind_spots:
            print_error(blind_spot)
        return ExitCode.OK
    output_graph = (
        full_graph.extract_subgraph(subgraph.nodes) if start or exclude or depth is not None else full_graph
    )
    format_graph = {"text": format_text, "json": format_json, "dot": format_dot}[output_format]
    for line in format_graph(output_graph, blind_spots):
        print(escape_for_stdout(line))
    return ExitCode.OK
