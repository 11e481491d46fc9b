"""Which variables a loop carries. It goes by bytecode, so every Python that the tests have should run it."""

from ckpt._state.jax.loop_variables import carried

LOOP = """
kept, fresh, constant, item = 1, 2, 3, 4
for _ in enumerate(look()):
    fresh = constant + sum([item for item in (1, 2)])
    {padding}
    kept = kept + fresh
"""


def test_carried_variables():
    def look():
        yield seen.append(carried())
        seen.append(carried())

    for padding in ("pass", "fresh += 0;" * 200):  # a long jump takes more instructions
        script = LOOP.format(padding=padding)
        for source in (script, "def train():" + script.replace("\n", "\n ") + "\ntrain()"):
            seen = []
            exec(source, {"look": look})  # noqa: S102
            assert seen == [{"kept": 1}, {"kept": 7}]
