"""Recognises padding that nothing marks as such, which would be scored as text."""

from typing import Any, NamedTuple

from jaxtyping import Int


class SpecialIds(NamedTuple):
    """The ids that may pad a text, and those that may begin or end one."""

    padding: frozenset[int] = frozenset()
    first: frozenset[int] = frozenset()
    last: frozenset[int] = frozenset()

    @classmethod
    def of(cls, *sources: Any) -> "SpecialIds":
        """From configs and tokenizers. A model without a padding id is mostly padded with its end id."""

        def ids(name: str) -> frozenset[int]:
            values = (getattr(source, f"{name}_token_id", None) for source in sources)
            lists = (value if isinstance(value, list) else [value] for value in values)
            return frozenset(x for found in lists for x in found if isinstance(x, int))

        return cls(ids("pad") or ids("eos"), ids("bos") | ids("eos"), ids("eos"))

    def refuse_padding(self, tokens: Int[Any, "T"], advice: str) -> None:
        ends = (
            ("begins", tokens[:2].tolist(), self.first),
            ("ends", tokens[-2:].tolist()[::-1], self.last),
        )
        for where, (outer, *inner), usual in ends:
            if outer in self.padding and (outer not in usual or inner == [outer]):
                raise ValueError(
                    f"a sequence {where} with the padding id {outer}, which would be scored as text; "
                    f"{advice}"
                )
