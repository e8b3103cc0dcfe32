"""Grouping rules as data, written in Python or read from TOML."""

import dataclasses
import os
import re
import tomllib
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any, Literal

from twinspec.optim._patterns import compile_pattern, suggestion

MAX_RULES_BYTES = 1 << 20
FORMAT_VERSION = 1
NUMBER_FIELD = re.compile(r"\{n(?:\+(\d+))?\}")


@dataclass(frozen=True)
class Rule:
    """Gives a role to the parameters whose dotted name matches a pattern.

    A pattern matches whole segments anywhere in a name, so `layer1` does not match `layer10`:

        *       any text within a segment
        **.     any number of segments
        #       a number
        {a,b}   either choice
        ^, $    the start and the end of the name

    Attributes:
        pattern: The pattern, of at most 500 characters and 8 wildcards.
        role: The role's name, without `/`. `{n}` or `{n+1}` in it stands for the last number that `#`
            matched.
        within: Limits the rule to parameters in a slab, or to those outside any slab.
        ndim: Limits the rule to parameters with this many axes.

    Examples:
        >>> import torch
        >>> from torch_impl.optim import GroupRules, Rule, build_groups
        >>> params = {f"layers.0.experts.{i}.weight": torch.ones(2, requires_grad=True) for i in (0, 1)}
        >>> rules = GroupRules([Rule("experts.#", "expert{n+1}")])
        >>> [group["name"] for group in build_groups(params, rules=rules)]
        ['slab0/expert1', 'slab0/expert2']
    """

    pattern: str
    role: str
    _: KW_ONLY
    within: Literal["any", "slab", "shared"] = "any"
    ndim: int | None = None

    def __post_init__(self) -> None:
        _expect(self, pattern=str, role=str, within=str, ndim=int | None)
        compile_pattern(self.pattern)
        if not self.role or "/" in self.role:
            raise ValueError(f"role is {self.role!r}; it must be a name without '/'")
        if NUMBER_FIELD.search(self.role) and "#" not in self.pattern:
            raise ValueError(f"role {self.role!r} needs a # in its pattern {self.pattern!r}")
        if self.within not in ("any", "slab", "shared"):
            raise ValueError(f"within is {self.within!r}; choose 'any', 'slab' or 'shared'")


@dataclass(frozen=True)
class GroupRules:
    """An ordered table of rules that assigns each parameter a slab and a role.

    The first rule that matches a name gives its role. If none does, the role is `other`.

    Attributes:
        rules: The rules, in order of precedence.
        slab: A pattern whose `#` is the slab's number. By default it is the first numbered segment,
            such as `3`, `layers_3` or `Block_3`.
        order: Roles in the order of their groups. Those not listed follow in the rules' order.
        no_decay: The roles that get no weight decay.
        ignore_case: Whether the patterns ignore case.
        allow_unused: Accept patterns that match nothing, for a table that serves many models.
            Otherwise such a pattern is an error.

    Examples:
        >>> import torch
        >>> from torch_impl.optim import GroupRules, Rule, build_groups
        >>> rules = GroupRules([Rule("*", "vector", ndim=1)], no_decay=["vector"])
        >>> groups = build_groups(torch.nn.Linear(4, 2), weight_decay=0.1, rules=rules)
        >>> {group["name"]: group["weight_decay"] for group in groups}
        {'shared/vector': 0.0, 'shared/other': 0.1}
    """

    rules: Sequence[Rule]
    _: KW_ONLY
    slab: str | None = None
    order: Sequence[str] = ()
    no_decay: Sequence[str] = ()
    ignore_case: bool = False
    allow_unused: bool = False

    def __post_init__(self) -> None:
        lists = dict.fromkeys(("rules", "order", "no_decay"), list | tuple)
        _expect(self, slab=str | None, ignore_case=bool, allow_unused=bool, **lists)
        for name in lists:
            object.__setattr__(self, name, tuple(getattr(self, name)))
        if invalid := [rule for rule in self.rules if not isinstance(rule, Rule)]:
            raise TypeError(f"rules holds {invalid[0]!r}; each must be a Rule(pattern, role)")
        if self.slab is not None and not compile_pattern(self.slab).groups:
            raise ValueError(f"slab is {self.slab!r}; it needs a # for the slab's number")
        roles = [*(rule.role for rule in self.rules), "other"]
        for name in ("order", "no_decay"):
            if unknown := [role for role in getattr(self, name) if role not in roles]:
                raise ValueError(
                    f"{name} has {unknown[0]!r}, which is no rule's role{suggestion(unknown[0], roles)}"
                )

    @classmethod
    def from_toml(cls, path: str | os.PathLike[str]) -> "GroupRules":
        """Reads the rules from a TOML file.

        Args:
            path: A UTF-8 file of at most 1 MiB. Its keys are this class's attributes, with one
                `[[rules]]` table for each `Rule`.

        Returns:
            The table of rules.

        Raises:
            ValueError: If the file is not such a table. The message names the file and the fault.

        Examples:
            >>> from pathlib import Path
            >>> from torch_impl.optim import GroupRules
            >>> _ = Path("rules.toml").write_text('''
            ... no_decay = ["bias"]
            ... [[rules]]
            ... pattern = "bias$"
            ... role = "bias"
            ... ''')
            >>> GroupRules.from_toml("rules.toml").rules
            (Rule(pattern='bias$', role='bias', within='any', ndim=None),)
        """
        try:
            if Path(path).stat().st_size > MAX_RULES_BYTES:
                raise ValueError(f"it is larger than the limit of {MAX_RULES_BYTES >> 20} MiB")
            fields = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
            if (version := fields.pop("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
                raise ValueError(
                    f"format_version is {version!r}; this gradtwin reads {FORMAT_VERSION}"
                )
            if isinstance(tables := fields.get("rules"), list):
                fields["rules"] = [_rule(number, table) for number, table in enumerate(tables, 1)]
            rules: GroupRules = _from_table(cls, fields)
        except UnicodeDecodeError:
            raise ValueError(f"{path}: it is not UTF-8; save it as UTF-8") from None
        except RecursionError:
            raise ValueError(f"{path}: it is nested too deeply") from None
        except (TypeError, ValueError) as error:
            raise ValueError(f"{path}: {error}") from None
        return rules


def _rule(number: int, table: Any) -> Any:
    try:
        return _from_table(Rule, table)
    except (TypeError, ValueError) as error:
        raise ValueError(f"rule {number}: {error}") from None


def _from_table(kind: Any, table: Any) -> Any:
    if not isinstance(table, dict):
        raise TypeError(f"{table!r} is not a table")
    fields = {field.name: field for field in dataclasses.fields(kind)}
    if unknown := table.keys() - fields.keys():
        key = min(unknown)
        advice = suggestion(key, fields)
        if kind is Rule and key in GroupRules.__annotations__:
            advice = "; put it above the first [[rules]]"
        raise ValueError(f"the key {key!r} is unknown{advice}")
    for name, field in fields.items():
        if field.default is dataclasses.MISSING and name not in table:
            raise ValueError(f"the key {name!r} is missing")
    return kind(**table)


def _expect(record: object, **kinds: Any) -> None:
    for name, kind in kinds.items():
        if not isinstance(value := getattr(record, name), kind):
            raise TypeError(f"{name} is {value!r:.60}; expected {getattr(kind, '__name__', kind)}")
