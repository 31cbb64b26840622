"""Typed options, remembered settings and defaults, resolved once into frozen settings per stage."""

from dataclasses import asdict, dataclass, fields, replace
from typing import Any

from dataselect.errors import UsageError
from dataselect.graph.settings import GraphSettings
from dataselect.model_names import DEFAULT_BACKBONE, ModelSpec
from dataselect.sae.settings import FULL_TOKENS, SaeSettings
from dataselect.stages.options import PathLike
from dataselect.stages.run import Run


@dataclass(frozen=True)
class ExtractSettings:
    backbone: str
    image_size: int | None
    tokens: int = FULL_TOKENS  # at most; a small pool has fewer
    seed: int = 0

    def __post_init__(self) -> None:
        if self.tokens < 1:
            raise UsageError(f"--tokens must be 1 or more, not {self.tokens}.")

    @classmethod
    def parse(cls, backbone: PathLike, image_size: int | None = None, **rest: int) -> "ExtractSettings":
        spec = ModelSpec.parse(backbone, image_size)
        return cls(spec.name, spec.image_size, **rest)

    @property
    def model(self) -> ModelSpec:
        return ModelSpec(self.backbone, self.image_size)


@dataclass(frozen=True)
class Recipe:
    """The settings of the stages before `rank`. A command replaces its own stage's with what was typed."""

    extract: ExtractSettings
    sae: SaeSettings
    graph: GraphSettings
    saved_sae: str | None = None  # the digest of a file given with `--from`, which then stands for `sae`

    @classmethod
    def remembered(cls, run: Run) -> "Recipe":
        """A stage that has run keeps its settings; one that has not takes its defaults and the run's seed."""
        saved = run.remembered("train-sae")
        return cls(
            _restore(ExtractSettings.parse(DEFAULT_BACKBONE, seed=run.seed), run.remembered("extract")),
            _restore(SaeSettings(seed=run.seed), saved),
            _restore(GraphSettings(seed=run.seed), run.remembered("build-graph")),
        ).with_saved_sae(saved, run.remembered("extract"))

    def with_saved_sae(self, record: dict[str, Any], extracted: dict[str, Any]) -> "Recipe":
        """A saved SAE brings its backbone, until a later `extract` asks for another."""
        if "saved" not in record or record["extracted"] != extracted:
            return self
        extract = replace(self.extract, backbone=record["backbone"], image_size=record["image_size"])
        return replace(self, extract=extract, saved_sae=record["saved"])

    def with_backbone(self, backbone: PathLike | None) -> "Recipe":
        if backbone is None or (spec := ModelSpec.parse(backbone)).name == self.extract.backbone:
            return self
        extract = replace(self.extract, backbone=spec.name, image_size=spec.image_size)
        return replace(self, extract=extract, saved_sae=None)

    def describe(self) -> dict[str, Any]:
        """For a manifest."""
        sae = {"saved": self.saved_sae} if self.saved_sae else asdict(self.sae)
        return {"extract": asdict(self.extract), "train-sae": sae, "build-graph": asdict(self.graph)}


def _restore[Settings](defaults: Settings, remembered: dict[str, Any]) -> Settings:
    """A setting that is newer than the record takes its default."""
    names = {field.name for field in fields(defaults)}  # type: ignore[arg-type]
    return replace(defaults, **{name: remembered[name] for name in names & remembered.keys()})  # type: ignore[type-var]
