"""The preflight numbers its nodes from 0 without gaps. If some of a job's nodes are left out, give the others their
ranks back."""

import re
from dataclasses import replace

from netprobe.records.findings import name_nodes
from netprobe.report import Report

_NAMED_NODES = re.compile(r"\bnode ([0-9]+)\b|\bnodes ([0-9]+(?:(?:-|, )[0-9]+)+)\b")
"""What `name_nodes` writes."""


def renumber_text(text: str, ranks: list[int]) -> str:
    """`ranks[n]` is the rank of what the text calls node `n`."""

    def rename(match: re.Match[str]) -> str:
        spans = [[int(number) for number in span.split("-")] for span in (match[1] or match[2]).split(", ")]
        if max(map(max, spans)) >= len(ranks):
            return match[0]
        return name_nodes(rank for span in spans for rank in ranks[span[0] : span[-1] + 1])

    return _NAMED_NODES.sub(rename, text)


def renumber_report(report: Report, ranks: list[int]) -> Report:
    if ranks == list(range(len(ranks))):
        return report
    findings = [
        replace(
            finding,
            nodes=[ranks[node] for node in finding.nodes],
            message=renumber_text(finding.message, ranks),
            fix=renumber_text(finding.fix, ranks),
        )
        for finding in report.findings
    ]
    nodes = [replace(node, rank=ranks[node.rank]) for node in report.nodes]
    paths = [replace(path, source=ranks[path.source], node=ranks[path.node]) for path in report.paths]
    return replace(report, findings=findings, nodes=nodes, paths=paths)
