"""Give each card a rail, and order the cards so that equal local ranks share a rail on all nodes."""

import itertools
from collections import defaultdict
from collections.abc import Callable
from functools import partial

from netprobe.decide.cluster import Inventories
from netprobe.decide.rail_matching import Rail
from netprobe.records.inventory import Card, Node

_UNKNOWN_DISTANCE = 5
_MOST_HALVES = 4
"""Every order of the halves is tried. A P800 server has two."""


def assign_cards(cluster: Inventories, rails: list[Rail]) -> list[tuple[list[int], list[str]]]:
    """For each node, return its cards in the order of local ranks, and the rail of each card.

    A node without cards gets each rail once.
    """

    def distance(rank: int, card: Card, rail: int) -> int:
        return card.distances.get(cluster.rails[rank][rails[rail].nics[rank] or ""].device, _UNKNOWN_DISTANCE)

    # One node decides which rail each local rank uses. The others follow it.
    leader = max(cluster.nodes, key=lambda node: len(node.cards.visible))
    cards = leader.cards.visible
    slots = _slots_from_list(leader.wishes.pinned_rails or leader.wishes.preferred_rails, leader.rank, rails)
    listed = bool(cards) and len(slots) == len(cards)
    if rails and not listed:
        cards = cards if leader.cards.listed else _by_half(cards)
        slots = _nearest([[distance(leader.rank, card, rail) for rail in range(len(rails))] for card in cards])

    def assign(node: Node) -> tuple[list[Card], list[int]]:
        own = node.cards.visible
        if not rails or not own:
            return own, list(range(len(rails)))
        if len(pinned := _slots_from_list(node.wishes.pinned_rails, node.rank, rails)) == len(own):
            return own, pinned  # the user pinned a rail for each card
        own_slots = slots[: len(own)]
        ordered = cards if node is leader else _follow(own, cards, own_slots, partial(distance, node.rank))
        if node.wishes.pinned_card_order:  # each card takes its rail with it
            return own, [own_slots[ordered.index(card)] for card in own]
        return ordered, own_slots

    return [
        ([card.index for card in own], [rails[slot].nics[rank] or "" for slot in own_slots])
        for rank, (own, own_slots) in zip(cluster.by_rank, map(assign, cluster.nodes), strict=True)
    ]


def _slots_from_list(names: list[str], rank: int, rails: list[Rail]) -> list[int]:
    indexes = {rail.nics[rank]: index for index, rail in enumerate(rails)}
    return [indexes[name] for name in names] if all(name in indexes for name in names) else []


def _nearest(distances: list[list[int]]) -> list[int]:
    """Choose each card's nearest rail. Cards that are equally near to several rails are split evenly among them."""
    tied: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for card, row in enumerate(distances):
        tied[tuple(rail for rail, value in enumerate(row) if value == min(row))].append(card)
    slots = [0] * len(distances)
    for rails, cards in tied.items():
        for position, card in enumerate(cards):
            slots[card] = rails[position * len(rails) // len(cards)]
    return slots


def _half_positions(cards: list[Card]) -> list[list[int]]:
    """List the positions of the cards in each XPULink half. Cards without XPULink count as one half."""
    positions: dict[int | None, list[int]] = defaultdict(list)
    for position, card in enumerate(cards):
        positions[card.half].append(position)
    return list(positions.values())


def _by_half(cards: list[Card]) -> list[Card]:
    return [cards[position] for half in _half_positions(cards) for position in half]


def _follow(own: list[Card], leaders: list[Card], slots: list[int], distance: Callable[[Card, int], int]) -> list[Card]:
    """Order a node's cards so that each is near its rail in `slots`.

    Each XPULink half moves as a whole, so that its ring is kept.
    """
    halves = [[own[position] for position in half] for half in _half_positions(own)]
    leaders_places = _half_positions(leaders)
    orders = []
    for sequence in itertools.permutations(halves) if len(halves) <= _MOST_HALVES else [tuple(halves)]:
        places = _half_positions([card for half in sequence for card in half])
        if list(map(len, places)) == list(map(len, leaders_places)):
            places = leaders_places  # differs only where the operator mixed the halves in the leader's list
        order: dict[int, Card] = {}
        for half, positions in zip(sequence, places, strict=True):
            costs = [[distance(card, slots[position]) for card in half] for position in positions]
            order.update(zip(positions, (half[index] for index in _cheapest_order(costs)), strict=True))
        orders.append([order[position] for position in range(len(own))])
    return min(orders, key=lambda cards: sum(map(distance, cards, slots)))


def _cheapest_order(costs: list[list[int]]) -> list[int]:
    """Choose a card for each slot, nearest pairs first. When distances are equal, a card keeps its position."""
    size = range(len(costs))
    order: dict[int, int] = {}
    for _, _, slot, card in sorted((costs[slot][card], slot != card, slot, card) for slot in size for card in size):
        if slot not in order and card not in order.values():
            order[slot] = card
    return [order[slot] for slot in size]
