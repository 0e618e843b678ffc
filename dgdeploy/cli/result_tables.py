"""Terminal output for the results of parity checks."""

from typing import TYPE_CHECKING

from rich.text import Text

from dgdeploy.cli.output import Cell, format_domain, format_verdict, print_line, print_table
from dgdeploy.formatting import escape_control_characters, format_truncated_list, quote_argument

if TYPE_CHECKING:
    from dgdeploy.evaluation.results import AccuracyFinding, DomainResult, ParityResult, SiteResult
    from dgdeploy.workflows._build import BuildResult
    from dgdeploy.workflows._compare import ComparisonResult
    from dgdeploy.workflows._export import ExportedFile

_MAX_LISTED_BOUND_COUNT = 5
_POOR_ACCURACY = 0.8
_FLIP_RATE_HEADING = ">Changed\npredictions"


def print_parity_result(result: "ParityResult") -> None:
    """Print the headline, the table of domains, and the failures and notes."""
    print_headline(_format_title(result), result)
    messages = result.failures + result.notes
    pooled_names = [name for name, row in result.domains.items() if row.pooled]
    if pooled_names and result.pooled_accuracy_drop_bound is not None:
        training_count = sum(sample.images for sample in result.training_evidence.values())
        messages.append(
            f"Too few images for a bound of their own: {format_truncated_list(pooled_names)}. "
            f"They pass on their measured accuracy drop, with {training_count:,} training images "
            "added, and on the 95% bound over all domains: "
            f"{100 * result.pooled_accuracy_drop_bound:.1f} points."
        )
    if result.adapted and any(row.held_out for row in result.domains.values()):
        messages.append(
            "This model adapted to a site, so its held-out rows do not measure domain "
            "generalisation."
        )
    print_domain_table(result.domains, messages, "Checkpoint", "File", is_adapted=result.adapted)


def print_parity_results(results: list["ParityResult"]) -> None:
    """Print the first of `results` and each that does not pass in full, and the other headlines."""
    detailed_results = results[:1] + [result for result in results[1:] if result.verdict != "pass"]
    brief_results = [result for result in results[1:] if result.verdict == "pass"]
    for result in detailed_results:
        print_parity_result(result)
        print_line()
    printed_notes = {note for result in detailed_results for note in result.notes}
    for result in brief_results:
        print_headline(_format_title(result), result)
        for note in result.notes:
            if note not in printed_notes:
                printed_notes.add(note)
                print_line(f"  {note}")
    if brief_results:
        print_line()


def print_accuracy_hint(result: "ParityResult | SiteResult") -> None:
    """Print the commands that explain and improve the accuracy in `result`, if it is poor."""
    finding = result.accuracy
    if finding is not None and _is_poor(finding):
        print_line(
            f"Accuracy is {finding.accuracy:.1%} in {finding.domain}, and parity does not test it. "
            "`dgdeploy evaluate` shows the errors, and `dgdeploy adapt` trains on a site's frames."
        )


def _is_poor(finding: "AccuracyFinding") -> bool:
    return finding.status == "chance" or finding.accuracy < _POOR_ACCURACY


def print_site_result(result: "SiteResult") -> None:
    """Print the result on a new site, with each domain's distance from the training data."""
    print_headline(_format_title(result), result)
    has_parity = result.parity is not None
    rows = result.domains.values()
    columns: dict[str, list[Cell]] = {
        "Domain": list(result.domains),
        ">Images": [f"{row.images:,}" for row in rows],
    }
    if result.labelled and has_parity:
        columns[">Checkpoint"] = [_format_optional(row.reference_accuracy, ".1%") for row in rows]
    if result.labelled:
        columns[">File"] = [_format_optional(row.accuracy, ".1%") for row in rows]
    if has_parity:
        columns[_FLIP_RATE_HEADING] = [_format_optional(row.flip_rate, ".1%") for row in rows]
    columns[">Distance"] = [_format_optional(row.distance, ".1f") for row in rows]
    columns[">Unfamiliar"] = [_format_optional(row.unfamiliar, ".1%") for row in rows]
    if has_parity:
        columns["Parity"] = [format_verdict(row.verdict) for row in rows]
    print_table(list(columns), zip(*columns.values(), strict=True))

    bound_messages = [
        _format_drop_bound(name, row.accuracy_drop_bound)
        for name, row in result.domains.items()
        if row.verdict == "unproven" and row.accuracy_drop_bound is not None
    ]
    for message in bound_messages[:_MAX_LISTED_BOUND_COUNT] + result.failures + result.notes:
        print_line(message)


def print_headline(title: str, result: "ParityResult | SiteResult | ComparisonResult") -> None:
    """Print the parity and accuracy findings. Neither is green if accuracy is poor or doubtful."""
    finding = result.accuracy
    is_doubtful = finding is not None and finding.status != "above_chance"
    is_poor = finding is not None and _is_poor(finding)
    parts: list[Cell] = [f"{title}: "]
    if result.verdict == "fail" and result.parity != "fail":
        parts += [format_verdict("fail"), "; "]

    if result.parity is None:
        parts.append("parity does not apply")
    elif result.parity == "pass" and (is_doubtful or is_poor or result.verdict != "pass"):
        parts.append("parity pass")
    else:
        parts += ["parity ", format_verdict(result.parity)]

    if finding is None:
        parts.append("; accuracy unknown without labels")
    elif is_doubtful:
        message = escape_control_characters(finding.format_message())
        parts += ["; accuracy ", Text(message, "yellow")]
    else:
        message = escape_control_characters(finding.format_message())
        parts += ["; lowest accuracy ", Text(message, "yellow" if is_poor else "")]
    print_line(*parts)


def print_domain_table(
    domains: dict[str, "DomainResult"],
    messages: list[str],
    reference_heading: str,
    model_heading: str,
    is_adapted: bool = False,
) -> None:
    """Print a row for each domain, the bounds of unproven domains, and then `messages`.

    Args:
        domains: The result for each domain, by name.
        messages: Failures and notes, one per line.
        reference_heading: The heading of the column with the reference's accuracy.
        model_heading: The heading of the column with the model's accuracy.
        is_adapted: Whether the model adapted to a site, which marks its held-out rows.
    """
    headings = (
        "Domain",
        ">Images",
        f">{reference_heading}",
        f">{model_heading}",
        _FLIP_RATE_HEADING,
        ">Accuracy\ndrop",
        "Parity",
    )
    table_rows = [
        (
            f"{name} (held out, adapted model)"
            if is_adapted and row.held_out
            else format_domain(name, row.held_out),
            f"{row.sampled_images:,} of {row.images:,}"
            if row.sampled_images
            else f"{row.images:,}",
            f"{row.reference_accuracy:.1%}",
            f"{row.accuracy:.1%}",
            f"{row.flip_rate:.1%}",
            f"{100 * row.accuracy_drop:.1f}",
            format_verdict(row.verdict),
        )
        for name, row in domains.items()
    ]
    print_table(headings, table_rows)

    unproven_names = [name for name, row in domains.items() if row.verdict == "unproven"]
    for name in unproven_names[:_MAX_LISTED_BOUND_COUNT]:
        image_count = domains[name].required_image_count
        quantity = f"About {image_count:,}" if image_count else "Over a million"
        print_line(
            _format_drop_bound(name, domains[name].accuracy_drop_bound),
            f" {quantity} images would give a pass or a fail.",
        )
    for message in messages:
        print_line(message)


def print_file_summary(file: "ExportedFile | BuildResult") -> None:
    """Print the path and size of an accepted or rejected file."""
    prefix = "Wrote" if file.accepted else "Rejected, and kept for inspection:"
    print_line(f"{prefix} {file.path} ({file.size / 1e6:.1f} MB)")


def print_build_result(result: "BuildResult") -> None:
    """Print a TensorRT engine's path, and its parity result or the reason that it has none."""
    if result.verdict:
        print_parity_result(result.verdict)
        print_line()
    print_file_summary(result)
    if result.unverified:
        print_line(f"It is unverified. {result.unverified}")
        command = f"dgdeploy verify {quote_argument(result.path.name)}"
        print_line(f"Before you deploy it, run on its GPU: {command}")


def _format_title(result: "ParityResult | SiteResult") -> str:
    return f"{result.model} on {result.backend} ({result.version}, {result.device})"


def _format_drop_bound(domain: str, bound: float) -> str:
    return f"Domain '{domain}': the accuracy drop is at most {100 * bound:.1f} points (95% bound)."


def _format_optional(value: float | None, format_spec: str) -> str:
    return "" if value is None else format(value, format_spec)
