"""Names the nodes of a program, for the hosts that start all of them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from bbrt.errors import InputError
from bbrt.roles.part import Part
from bbrt.runtime.options import whole_number


def require_one_program(parts: Iterable[Part]) -> None:
    roles = {part.plan.program: part.role for part in parts}
    if len(roles) > 1:
        raise InputError(f"the parts for {list(roles.values())} come from different programs")


def roster(parts: Mapping[str, Any], replicas: Mapping[str, int] | None, bind: Any) -> list[dict[str, Any]]:
    """The arguments of each `Node`. A role in `replicas` has the ids "role0", "role1"..., and any other is its own id.

    `bind` maps a role to the fillings of all its nodes, or to a list with those of each.
    """
    parts = {role: part if isinstance(part, Part) else Part.load(part) for role, part in parts.items()}
    replicas, bind = replicas or {}, bind or {}
    require_one_program(parts.values())
    for role, part in parts.items():
        if role != part.role or parts.keys() != set(part.plan.roles):
            raise InputError(f"expected each of the parts {part.plan.roles} under its role's name; found {dict(parts)}")
    if unknown := [role for role in (*replicas, *bind) if role not in parts]:
        raise InputError(f"replicas and bind are dicts by role, and the roles are {list(parts)}; found {unknown}")
    ids = {role: [role] for role in parts}
    for role, count in replicas.items():
        ids[role] = [f"{role}{index}" for index in range(whole_number(f"replicas[{role!r}]", count, 1))]
    nodes = []
    for role, part in parts.items():
        given = bind.get(role, {})
        fillings = given if isinstance(given, list | tuple) else [given] * len(ids[role])
        if len(fillings) != len(ids[role]):
            raise InputError(f"bind[{role!r}] has {len(fillings)} entries for {len(ids[role])} nodes")
        peers = {other: ids[other] for other in part.peer_roles}
        nodes += [{"part": part, "id": id, "peers": peers, "bind": each} for id, each in zip(ids[role], fillings)]
    if len({node["id"] for node in nodes}) != len(nodes):
        raise InputError(f"numbering the replicas of {list(replicas)} gives two nodes one id; rename a role")
    return nodes
