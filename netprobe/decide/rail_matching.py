"""Which NICs of different nodes are the same rail, and which card uses which rail."""

from collections import defaultdict
from dataclasses import dataclass

from netprobe.decide.cluster import Cluster
from netprobe.records import Card, Nic, address_number

_UNKNOWN_DISTANCE = 5


@dataclass(frozen=True)
class Rail:
    nics: list[str | None]
    """Its interface on each node."""

    @property
    def name(self) -> str:
        return next(name for name in self.nics if name)


def match_rails(cluster: Cluster) -> list[Rail]:
    own = [[nic for name in cluster.rails[node.rank] if (nic := node.nic(name))] for node in cluster.nodes]
    # Each rail is known by its NIC on the first node that has it.
    known = max(own, key=len).copy()
    rails = [Rail([None] * len(own)) for _ in known]
    for rank, nics in enumerate(own):
        matches = _match(nics, known)
        for position, nic in enumerate(nics):
            if position not in matches:
                matches[position] = len(known)
                known.append(nic)
                rails.append(Rail([None] * len(own)))
            rails[matches[position]].nics[rank] = nic.name
    return rails


def _match(nics: list[Nic], known: list[Nic]) -> dict[int, int]:
    """By subnet. Routed rails go by the longest common prefix; rails on one subnet by name, else by order."""
    matches: dict[int, int] = {}
    for position, nic in enumerate(nics):
        same = [index for index, other in enumerate(known) if other.subnet == nic.subnet]
        if len(same) == 1 and sum(other.subnet == nic.subnet for other in nics) == 1:
            matches[position] = same[0]
    if matches:
        return matches
    if len({nic.subnet for nic in known}) == len(known):
        for position, nic in enumerate(nics):
            differing = [_differing_bits(nic, other) for other in known]
            if differing.count(min(differing)) == 1:
                matches[position] = differing.index(min(differing))
        if len(set(matches.values())) == len(nics):
            return matches
    names = {other.name: index for index, other in enumerate(known)}
    matches = {position: names[nic.name] for position, nic in enumerate(nics) if nic.name in names}
    free = (index for index in range(len(known)) if index not in set(matches.values()))
    return matches | dict(zip((place for place in range(len(nics)) if place not in matches), free, strict=False))


def _differing_bits(first: Nic, second: Nic) -> int:
    return (address_number(first.address or "0.0.0.0") ^ address_number(second.address or "0.0.0.0")).bit_length()


def assign_cards(cluster: Cluster, rails: list[Rail]) -> list[tuple[list[int], list[str]]]:
    """For each node, its cards in the order of local ranks, and each one's rail. Without cards, each rail once."""

    def distance(rank: int, card: Card, rail: int) -> int:
        return card.distances.get(cluster.rails[rank][rails[rail].nics[rank] or ""].device, _UNKNOWN_DISTANCE)

    reference = max(cluster.nodes, key=lambda node: len(node.cards.visible))
    cards = reference.cards.visible
    slots = _slots_from_list(reference.wishes.pinned_rails or reference.wishes.preferred_rails, reference.rank, rails)
    listed = bool(cards) and len(slots) == len(cards)
    if rails and not listed:
        slots = _nearest([[distance(reference.rank, card, rail) for rail in range(len(rails))] for card in cards])

    assignments = []
    for node in cluster.nodes:
        own = node.cards.visible
        if not rails or not own:
            assignments.append(([card.index for card in own], [rail.nics[node.rank] or "" for rail in rails]))
            continue
        own_slots = _slots_from_list(node.wishes.pinned_rails, node.rank, rails)
        if len(own_slots) != len(own):  # a pin for each card is taken as it is
            own_slots = slots[: len(own)]
            if not (listed and node is reference):
                costs = [[distance(node.rank, card, rail) for card in own] for rail in own_slots]
                own = [own[position] for position in _cheapest_order(costs)]
        assignments.append(([card.index for card in own], [rails[rail].nics[node.rank] or "" for rail in own_slots]))
    return assignments


def _slots_from_list(names: list[str], rank: int, rails: list[Rail]) -> list[int]:
    indexes = {rail.nics[rank]: index for index, rail in enumerate(rails)}
    return [indexes[name] for name in names] if all(name in indexes for name in names) else []


def _nearest(distances: list[list[int]]) -> list[int]:
    """Each card's nearest rail. Cards that are equally near to several share them out in blocks."""
    tied: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for card, row in enumerate(distances):
        tied[tuple(rail for rail, value in enumerate(row) if value == min(row))].append(card)
    slots = [0] * len(distances)
    for rails, cards in tied.items():
        for position, card in enumerate(cards):
            slots[card] = rails[position * len(rails) // len(cards)]
    return slots


def _cheapest_order(costs: list[list[int]]) -> list[int]:
    """A card for each slot, nearest pairs first. A card keeps its place unless moving it gains something."""
    size = range(len(costs))
    order: dict[int, int] = {}
    for _, _, slot, card in sorted((costs[slot][card], slot != card, slot, card) for slot in size for card in size):
        if slot not in order and card not in order.values():
            order[slot] = card
    return [order[slot] for slot in size]
