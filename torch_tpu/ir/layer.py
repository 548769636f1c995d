"""Which part of the user's model a value comes from."""

from dataclasses import dataclass, replace

FROM_EAGER = (
    "eager"  # among an input's `readers`: code outside the graphs computed it, and another cut may include that
)


@dataclass(frozen=True)
class Layer:
    """Where a node comes from. `name` is for people; `key` names its value in a calibration table."""

    name: str = ""
    key: str = ""
    paths: tuple[str, ...] = ()  # every module and layer name that the node answers to
    source: str = ""
    site: str = ""  # a digest of the source line, for ops that belong to no module of their own
    readers: tuple[str, ...] = ()  # the operands of later ops that the value reaches unchanged, nearest first
    borrows: bool = False  # it holds values made elsewhere, so it may take the range that its readers saw

    def __str__(self) -> str:
        return f"{self.name} ({self.source})" if self.source else self.name

    def followed_by(self, last: "Layer") -> "Layer":
        """The layer of a fused node: it goes by its first op's name, and computes its last op's value."""
        return replace(last, name=self.name, source=self.source, paths=(*self.paths, *last.paths))
