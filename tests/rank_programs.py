"""Random programs of collectives, and an independent model of how far their ranks get."""

from hypothesis import strategies as st

from torchsan.runlog.ranks import Issued, Left, Waited

KINDS = [("all_reduce", "float32[4]"), ("all_reduce", "float32[5]"), ("broadcast", "float32[4], root 0")]


@st.composite
def programs(draw):
    """A correct program, and then perhaps a few ranks' calls dropped, swapped or changed."""
    world = draw(st.integers(2, 8))
    subgroups = draw(st.lists(st.lists(st.integers(0, world - 1), min_size=2, unique=True).map(sorted), max_size=3))
    groups, scripts = [list(range(world)), *subgroups], [[] for _ in range(world)]
    for _ in range(draw(st.integers(1, 10))):
        group = draw(st.integers(0, len(groups) - 1))
        if draw(st.integers(0, 3)):
            kind = draw(st.sampled_from(KINDS))
            for rank in groups[group]:
                scripts[rank].append((group, *kind, None, draw(st.integers(0, 2))))
        else:
            sender, receiver = draw(st.permutations(groups[group]))[:2]
            scripts[sender].append((group, "send", "int64[1]", receiver, draw(st.integers(0, 2))))
            scripts[receiver].append((group, "recv", "int64[1]", sender, draw(st.integers(0, 2))))
    for _ in range(draw(st.integers(0, 2))):
        script = draw(st.sampled_from(scripts))
        if script:
            call = script.pop(draw(st.integers(0, len(script) - 1)))
            if draw(st.integers(0, 3)):
                script.insert(draw(st.integers(0, len(script))), call)
    return groups, [list(instructions(script)) for script in scripts]


def instructions(script):
    """Each call is waited for after as many further calls as its last field says."""
    for number, call in enumerate(script):
        yield "issue", call[:4]
        is_last = number == len(script) - 1
        due = (n for n in range(number + 1) if n + script[n][4] == number or (is_last and n + script[n][4] > number))
        yield from (("wait", n) for n in due)


def execute(groups, scripts):
    """Run the ranks until none can move. Returns how far each got, and whether all went well."""
    at, issued = [0] * len(scripts), [[] for _ in scripts]

    def partners(rank, number):
        """The other ranks' matching calls, or None while some are yet to be made."""
        group, operation, _, peer = call = issued[rank][number]
        if peer is None:
            calls = {r: [c for c in issued[r] if c[0] == group and c[3] is None] for r in groups[group]}
            position = sum(c[0] == group and c[3] is None for c in issued[rank][:number])
        else:
            counterpart = group, "recv" if operation == "send" else "send", call[2], rank
            calls, position = {peer: [c for c in issued[peer] if c == counterpart]}, issued[rank][:number].count(call)
        return [own[position] for own in calls.values()] if all(len(own) > position for own in calls.values()) else None

    has_moved = True
    while has_moved:
        has_moved = False
        for rank, script in enumerate(scripts):
            if at[rank] < len(script):
                action, what = script[at[rank]]
                if action == "issue":
                    issued[rank].append(what)
                elif (others := partners(rank, what)) is None or (others[0][3] is None and len(set(others)) > 1):
                    continue
                at[rank], has_moved = at[rank] + 1, True
    return at, at == list(map(len, scripts))


def records(script, reached):
    """What a rank has logged by the time that it is stuck: a wait is logged before it is entered."""
    for action, what in script[: reached + 1]:
        if action == "wait":
            yield Waited(what)
        else:
            yield Issued(*what[:3], 0, is_blocking=False, peer=None if what[3] is None else [what[3], 0])
    if reached == len(script):
        yield Left(has_failed=False, stack=0)
