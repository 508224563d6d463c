"""Check the cards: how many there are, their health, and the XPULinks between them."""

from collections.abc import Iterator

from netprobe.records.findings import Finding
from netprobe.records.inventory import Card, Node
from netprobe.records.settings import Settings

BUSY_MIB = 1024
_LARGEST_RING = 16
"""No server has more cards, and the search for a ring grows quickly with their number."""


def card_findings(nodes: list[Node], settings: Settings) -> Iterator[Finding]:
    """Yield the findings about every node's cards. A job on the CPU has none."""
    if settings.device == "cpu" or not (settings.device == "xpu" or any(node.cards.expected for node in nodes)):
        return
    needed = settings.cards_needed or max(1, *(node.cards.usable for node in nodes))
    for node in nodes:
        yield from _count(node, needed)
        yield from _health(node)
        yield from _not_checked(node)
        for setting in node.host.risky_settings:
            message = f"{setting} is set; with it, cards have been reported to hang"
            fix = f"Unless Kunlunxin told you to set it: `unset {setting.partition('=')[0]}`."
            yield Finding("xpu-variable", "warning", [node.rank], message, fix)


def _count(node: Node, needed: int) -> Iterator[Finding]:
    cards, here = node.cards, [node.rank]
    if len(cards.visible) < needed:
        message = cards.problem or f"{len(cards.visible)} P800 cards are visible, and the job needs {needed} a node"
        fix = (
            "Give the container its cards (`--device /dev/xpu0 ... --device /dev/xpuctrl`, or the resource"
            " `kunlunxin.com/xpu`) and check XPU_VISIBLE_DEVICES. To run without cards, set cluster.device=cpu."
        )
        if cards.signs:
            fix += " If this host does have P800s, send us the result of `python -m netprobe --record DIR`."
        yield Finding("xpu-missing", "error", here, message, fix)
    if cards.granted and len(cards.visible) > cards.granted:
        message = (
            f"the container asked for {cards.granted} cards and sees {len(cards.visible)}, as a privileged one does;"
            " nothing says which are its own, and the others may belong to another job"
        )
        fix = (
            "Run it without privileges (kubernetes.privileged=false), or ask for all of the host's cards, or list"
            " its own in XPU_VISIBLE_DEVICES."
        )
        yield Finding("xpu-not-granted", "error", here, message, fix)


def _health(node: Node) -> Iterator[Finding]:
    cards, here = node.cards.visible, [node.rank]
    if busy := [f"{card.label} with {card.used_mib} MiB" for card in cards if (card.used_mib or 0) > BUSY_MIB]:
        fix = "Find it with `xpu-smi` and stop it, or leave those cards out of XPU_VISIBLE_DEVICES."
        yield Finding("xpu-busy", "error", here, f"in use by another process: {', '.join(busy)}", fix)
    if faulty := [card.label for card in cards if card.uncorrected_errors]:
        fix = "Reset or replace the card, or leave it out of XPU_VISIBLE_DEVICES."
        yield Finding("xpu-ecc", "error", here, f"uncorrected memory errors on {', '.join(faulty)}", fix)
    if down := [f"link {link} of {card.label}" for card in cards for link in card.links_down or []]:
        fix = "Collectives that need it will be slow or fail. Check `xpu-smi xpulink -s`, and reset the cards."
        yield Finding("xpu-link", "warning", here, f"an XPULink is down: {', '.join(down)}", fix)


def _not_checked(node: Node) -> Iterator[Finding]:
    cards, here = node.cards, [node.rank]
    if not cards.visible:
        return
    fix = "Mount the host's xpu-smi into the container, and check that it answers there."
    if cards.numbering_doubt:
        message = f"the cards' numbering is not known, so a card may not get its nearest rail: {cards.numbering_doubt}"
        yield Finding("not-checked", "info", here, message, fix)
    modules = [card for card in cards.visible if card.half is not None]
    if cards.health_unchecked:
        message = f"the cards' health and use were not checked: {cards.health_unchecked}"
        yield Finding("not-checked", "info", here, message, fix)
    elif len(modules) > 1 and any(card.linked is None or card.links_down is None for card in modules):
        message = "the XPULinks were not checked: `xpu-smi topo -m` or `xpu-smi xpulink -s` did not describe every card"
        yield Finding("not-checked", "info", here, message, fix)


def ring_findings(node: Node, order: list[int], settings: Settings) -> Iterator[Finding]:
    """Warn of tensor-parallel groups without a ring. `order` has the cards' indexes in the order of local ranks."""
    by_index, size = {card.index: card for card in node.cards.visible}, settings.tensor_parallel
    cards = [by_index[index] for index in order][: settings.cards_needed]
    if not 1 < size <= _LARGEST_RING or len(cards) % size or any(card.linked is None for card in cards):
        return
    for start in range(0, len(cards), size):
        if not _closes_ring(cards[start : start + 1], cards[start + 1 : start + size]):
            names = ", ".join(card.label for card in cards[start : start + size])
            message = f"no XPULink ring joins the tensor-parallel group of {names}, so XCCL will use the slower PCIe"
            fix = "Take each group's cards from one half of the host; `xpu-smi topo -m` marks their links with XL."
            yield Finding("xpu-link", "warning", [node.rank], message, fix)


def _closes_ring(path: list[Card], left: list[Card]) -> bool:
    """Whether the path can go on through all the cards that are left, and then back to its start."""
    reachable = path[-1].linked or []
    if not left:
        return path[0].bus_id in reachable
    return any(
        _closes_ring([*path, card], [other for other in left if other is not card])
        for card in left
        if card.bus_id in reachable
    )
