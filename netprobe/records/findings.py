"""Define findings and their stable codes. docs/codes.md has a section for each code."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

from netprobe.support.errors import Exit

Severity = Literal["info", "warning", "error"]

ABSENCE_CODES = ("master-unreachable", "node-missing", "node-lost", "hub-unavailable")
"""Something was not there, and may be later."""
JOIN_CODES = (*ABSENCE_CODES, "rank-conflict", "job-mismatch", "bad-input", "internal-error")
"""These errors cannot be ignored, because the job cannot run unless all its nodes have joined."""
CODES = (
    *JOIN_CODES,
    "port-busy",
    "tcp-blocked",
    "tcp-intercepted",
    "mtu-black-hole",
    "mtu-mismatch",
    "nic-unusable",
    "hostname-misleading",
    "nic-names-differ",
    "proxy-variable",
    "version-drift",
    "rdma-port-down",
    "rdma-no-gid",
    "rdma-no-device",
    "rdma-unreachable",
    "rdma-rails-differ",
    "rdma-arp",
    "rdma-slow",
    "memlock-low",
    "shm-small",
    "nofile-low",
    "clock-skew",
    "xpu-missing",
    "xpu-busy",
    "xpu-ecc",
    "xpu-not-granted",
    "xpu-link",
    "xpu-variable",
    "storage-not-shared",
    "storage-low",
    "not-checked",
)
SIDECAR_OPT_OUT = 'Istio: the pod label `sidecar.istio.io/inject: "false"`'


@dataclass(frozen=True)
class Finding:
    """One problem or remark: its code, the nodes that it concerns, what was seen, and how to fix it."""

    code: str
    severity: Severity
    nodes: list[int]
    message: str
    fix: str


def name_nodes(ranks: Iterable[int]) -> str:
    """Format ranks for a message, such as `node 2` or `nodes 0-3, 7`."""
    ordered = sorted(set(ranks))
    runs: list[list[int]] = []
    for rank in ordered:
        if runs and rank == runs[-1][1] + 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    spans = ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)
    return f"node {spans}" if len(ordered) == 1 else f"nodes {spans}"


def merge_alike(findings: Iterable[Finding]) -> list[Finding]:
    """Merge findings that differ only in their nodes, and sort the result with errors first."""
    merged: dict[tuple[str, Severity, str, str], set[int]] = {}
    for finding in findings:
        merged.setdefault((finding.code, finding.severity, finding.message, finding.fix), set()).update(finding.nodes)
    alike = [Finding(code, level, sorted(nodes), text, fix) for (code, level, text, fix), nodes in merged.items()]
    return sorted(alike, key=lambda finding: ("error", "warning", "info").index(finding.severity))


def demote(findings: Iterable[Finding], ignored: Iterable[str]) -> list[Finding]:
    """Turn errors with an ignored code into warnings, except for JOIN_CODES."""
    codes = set(ignored) - set(JOIN_CODES)
    return [replace(f, severity="warning") if f.severity == "error" and f.code in codes else f for f in findings]


def exit_code(findings: Iterable[Finding]) -> Exit:
    errors = {finding.code for finding in findings if finding.severity == "error"}
    if not errors:
        return Exit.DONE
    return Exit.PEER_ABSENT if errors <= set(ABSENCE_CODES) else Exit.PREFLIGHT_FAILED
