"""What a comparison reports."""

from dataclasses import dataclass
from typing import final

# A rule's name is stable. Each says whether it is breaking.
RULES = {
    "layout-changed": True,
    "field-moved": True,
    "field-inserted": True,
    "field-removed": True,
    "field-replaced": True,
    "field-retyped": True,
    "required-field-appended": True,
    "appended-field-refused": True,
    "enum-value-changed": True,
    "reply-changed": True,
    "omitted-field-misread": True,
    "appended-field-ignored": False,
    "default-changed": False,
    "message-on-one-side": False,
    "type-unresolved": False,
}


@final
@dataclass(frozen=True, slots=True)
class Finding:
    """One difference between two descriptions.

    Attributes:
        rule: A stable name, such as "field-moved".
        field: None if the finding is about the whole message.
        consequence: What happens when the two sides talk. The wording may change.
    """

    rule: str
    message: str
    field: str | None
    consequence: str

    @property
    def breaking(self) -> bool:
        """Whether one side would refuse or misread what the other sends."""
        return RULES[self.rule]

    def __str__(self) -> str:
        place = self.message if self.field is None else f"{self.message}.{self.field}"
        return (
            f"{'breaking' if self.breaking else 'remark'} {self.rule} {place}: {self.consequence}"
        )
