"""`Run`: all the config keys of a training run, with their defaults and checks."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

import policies
from policies.extend import check_release, host, paths, routers, unknown, without
from zoo import tasks
from zoo.config.checkpoint import CheckpointConfig
from zoo.config.optimizers import OptimizerConfig
from zoo.data import DataConfig
from zoo.errors import UserError
from zoo.models import ModelConfig, rounding, weights
from zoo.models.lora import LoraConfig, is_adapter
from zoo.models.trained import Trained
from zoo.runtime.meshes import MeshConfig, batch_ways
from zoo.runtime.settings import Section
from zoo.state import as_policy
from zoo.tasks.preference import DpoConfig

# Two ways to say one thing. The second counts unless it is 0, so setting only the first clears it.
ALTERNATIVES = {"steps": "epochs", "optimizer.warmup_steps": "optimizer.warmup_fraction"}
INIT = "init"  # As `teacher`, it stands for the model that the run starts from.
# In earlier releases these presets quantized their heads, and two of them had another scaling.
_CHANGED_PRESETS = ("collage_fp8", "collage_int8", "collage_scalify")
_FIRST_SCALINGS = {"rowwise": "current", "int8_rotated": "int8"}


@dataclasses.dataclass(frozen=True)
class Run(Section):
    """The config of a training run. It is frozen, and checked when it is made.

    docs/config.md has each key's default.

    Attributes:
      policy: the precision policy. Given as a preset's name or as its fields; held as a `Policy`.
      seed: seeds the first weights, the order of the data, dropout and stochastic rounding.
      steps: how many optimizer steps to take, unless `epochs` is set.
      batch_size: the examples in a step, over all devices.
      seq_len: the tokens in an example; 0 to follow the longest conversation.
      microbatches: how many parts a batch is split into, for gradient accumulation.
      gradient_release: whether each layer is updated as soon as its gradient exists.
      init_from: a trained model to start from, named as for `from_pretrained`.
      init_dither: whether to dither the bfloat16 weights of `init_from`; see `policies.dither`.
      log_every: steps between logs.
      log_edq: whether to log effective descent quality (EDQ) and lost updates.
      log_fp8: whether to log `policies.fp8_rates`.
      eval_every: steps between evaluations; 0 for only the first and the last.
      eval_batches: the most batches in an evaluation.
      max_skipped: how many steps in a row may be skipped as not finite before the run stops.
      sample_tokens: how many tokens a decoder generates at the end of the run.
      model: the `model.*` keys.
      optimizer: the `optimizer.*` keys.
      data: the `data.*` keys.
      mesh: the `mesh.*` keys.
      checkpoint: the `checkpoint.*` keys.
      variants: named sets of changes to these keys, for `compare` and `plan`.
      epochs: how many passes to make over the data. Unless it is 0, `steps` follows from it.
      offload: what is kept in the host's memory: "none", "optimizer", "activations" or "both".
      lora: the `lora.*` keys. With a rank, only adapters and a classifier's head are trained.
      freeze: patterns for the paths of parameters that aren't trained.
      auto_float16: whether bfloat16 matmuls run in float16 on a GPU that has no bfloat16.
      teacher: a frozen model to distil, named as `init_from` is; or "init" for the starting model.
      teacher_policy: the teacher's policy, given as `policy` is. By default it is held in bfloat16,
        and "init" follows the run's own policy, without its `serving`.
      teacher_weight: multiplies the KL divergence from the teacher, which is added to the loss.
      dpo: the `dpo.*` keys.
      serving: the format that the model will be served in, and trains through. It sets the policy's
        field of that name, and is read from there if it is empty. "none" clears that field.
      label_weight: multiplies the cross-entropy under a teacher. At 0 the loss is the divergence
        alone, which then counts at every token.
      imitation_steps: the steps of a first stage, in which the rounded model learns to imitate its
        unrounded start. With -1, a fine-tune through a 4-bit format chooses them.
      imitation_rate: that stage's peak learning rate; 0 to follow the size of the weights.
      wide_forward_steps: in how many of the last steps the forward pass of quantized matmuls is
        wide. The trained model is then used with wide matmuls.

    Examples:
      >>> from zoo.config import Run
      >>> run = Run(policy="bf16").updated({"model": {"layers": 4}})
      >>> run.policy.name, run.model.layers, run.model.width
      ('bf16', 4, 128)
    """

    policy: Any = "collage_plus"  # a Policy once made; given as a preset's name, or as its fields
    seed: int = 0
    steps: int = 250
    batch_size: int = 16
    seq_len: int = 128
    microbatches: int = 1
    gradient_release: bool = False
    init_from: str = ""
    init_dither: bool = True
    log_every: int = 25
    log_edq: bool = True
    log_fp8: bool = False
    eval_every: int = 125
    eval_batches: int = 16
    max_skipped: int = 40
    sample_tokens: int = 200
    model: ModelConfig = dataclasses.field(default_factory=ModelConfig)
    optimizer: OptimizerConfig = dataclasses.field(default_factory=OptimizerConfig)
    data: DataConfig = dataclasses.field(default_factory=DataConfig)
    mesh: MeshConfig = dataclasses.field(default_factory=MeshConfig)
    checkpoint: CheckpointConfig = dataclasses.field(default_factory=CheckpointConfig)
    variants: Any = dataclasses.field(default_factory=dict)
    epochs: float = 0.0
    offload: str = "none"
    lora: LoraConfig = dataclasses.field(default_factory=LoraConfig)
    freeze: Any = ()
    auto_float16: bool = True
    teacher: str = ""
    teacher_policy: Any = ""
    teacher_weight: float = 1.0
    dpo: DpoConfig = dataclasses.field(default_factory=DpoConfig)
    serving: str = ""
    label_weight: float = 1.0
    imitation_steps: int = -1
    imitation_rate: float = 0.0
    wide_forward_steps: int = 0

    def check(self) -> None:
        """Raises a `UserError` for an invalid key, and turns `policy` into a `Policy`."""
        policy = rounding.with_format(as_policy(self.policy), self.serving)
        object.__setattr__(self, "policy", policy)
        object.__setattr__(self, "serving", policy.serving or "")
        self.require_at_least(1, "steps", "batch_size", "microbatches")
        self.require_at_least(1, "log_every", "eval_batches", "max_skipped")
        self.require_at_least(0, "seed", "seq_len", "eval_every", "sample_tokens", "epochs")
        self.require_at_least(0, "teacher_weight", "label_weight", "imitation_rate")
        self.require_at_least(-1, "imitation_steps")
        self.require_at_least(0, "wide_forward_steps")
        if self.teacher_policy:
            # One policy has one spelling, so that a resume can compare them.
            object.__setattr__(self, "teacher_policy", as_policy(self.teacher_policy).name)
        self.require_one_of("offload", host.NAMES)
        self.read_list("freeze")
        patterns = [*self.policy.patterns, *self.freeze, *self.lora.targets]
        depths = paths.depths_below("blocks", patterns)
        object.__setattr__(self, "model", dataclasses.replace(self.model, depths=depths))
        if self.epochs >= 2**31:
            raise self.error("epochs", "must be less than 2**31")
        if self.log_fp8 and not self.policy.recipes:
            raise self.error("log_fp8", f"needs a policy with fp8, and {self.policy.name} has none")
        if self.wide_forward_steps and self.data.task == tasks.Preference.name:
            raise self.error("wide_forward_steps", "would set the model apart from DPO's reference")
        if self.seed >= 2**31:
            raise self.error("seed", "must be less than 2**31")
        if self.batch_size % self.microbatches:
            raise self.error("microbatches", f"must divide batch_size={self.batch_size}")
        if self.gradient_release:
            check_release(self.policy)
        if self.gradient_release and self.microbatches > 1:
            raise self.error(
                "gradient_release",
                f"keeps no sum for microbatches={self.microbatches}; set that to 1",
            )
        if self.seq_len > self.model.max_length > 0:
            raise self.error("seq_len", f"must be at most model.max_length={self.model.max_length}")
        if not isinstance(self.variants, Mapping) or not all(
            isinstance(changes, Mapping) for changes in self.variants.values()
        ):
            raise self.error("variants", "must map each name to the keys that it changes")

    @property
    def task(self) -> tasks.Task:
        """The task that this run's data and model select."""
        task = tasks.task_for(self.data, self.model)
        if isinstance(task, tasks.Preference):
            return dataclasses.replace(task, **dataclasses.asdict(self.dpo))
        return task

    @property
    def inference_policy(self) -> policies.Policy:
        """The policy that the run ends under. It has no `serving`, which rounds on loading."""
        policy = self.policy.without_serving
        return without(policy, "fp8") if self.wide_forward_steps else policy

    @property
    def is_dpo(self) -> bool:
        """Whether the run trains on preferences, against a reference."""
        return isinstance(self.task, tasks.Preference) and bool(self.label_weight)

    @property
    def freezes(self) -> bool:
        """Whether the run leaves any parameter untrained."""
        return bool(self.lora.rank or self.freeze)

    @property
    def frozen_formats(self) -> dict[str, str | None]:
        """The policy's `frozen` under "", and each override's under its pattern."""
        named = {o.pattern: o.frozen for o in self.policy.overrides if o.frozen != "inherit"}
        return {"": self.policy.frozen, **named}

    @property
    def quantized(self) -> list[str]:
        """The formats under 16 bits that the run itself rounds frozen weights to."""
        if self.model.published_formats and not weights.quantizes_more(self.model, self.policy):
            return []
        formats = set(filter(None, self.frozen_formats.values())) if self.freezes else set()
        return sorted(formats - {"bfloat16"}, reverse=True)

    def takes_adapters_of(self, source: "Run") -> bool:
        """Whether a start from `source` goes on with its adapters, on the same frozen weights."""
        ours, theirs = (
            (run.lora.rank, set(run.lora.targets), set(run.freeze), run.frozen_formats)
            for run in (self, source)
        )
        return bool(self.lora.rank) and ours == theirs

    @property
    def trained(self) -> Trained:
        """The filter for the parameters that the run trains."""
        return Trained(self.freeze, bool(self.lora.rank), bool(self.model.labels))

    @property
    def is_dithered(self) -> bool:
        """Whether the run dithers any bfloat16 weights of `init_from` before its first step."""
        parts = (self.policy, *self.policy.overrides)
        dtypes = [dtype for part in parts for dtype in (part.param_dtype, part.compute_dtype)]
        return bool(self.init_from) and self.init_dither and "bfloat16" in dtypes

    def dithers(self, name: str) -> bool:
        """Whether the parameter `name` is dithered. An override may give it another dtype."""
        is_loaded = self.trained.includes(name) and not is_adapter(name)
        return self.is_dithered and is_loaded and routers.settings(self.policy, name).reads_bfloat16

    @classmethod
    def from_saved(cls, values: Mapping[str, Any]) -> "Run":
        """The run saved in a checkpoint or a workdir, by this release or an earlier one."""
        return cls.from_dict(migrated(values))

    def for_devices(self, devices: int) -> "Run":
        """A copy with a row for each device, if the batch has fewer rows than that."""
        ways = batch_ways(self.mesh, devices)
        if self.batch_size >= ways:
            return self
        return dataclasses.replace(self, batch_size=ways * self.microbatches)

    def to_dict(self) -> dict[str, Any]:
        """The config as nested JSON values, which `from_dict` takes back."""
        values: dict[str, Any] = json.loads(json.dumps(dataclasses.asdict(self)))
        del values["model"]["depths"]  # `check` derives it
        # Only the key has the format, so that it stays when the policy is replaced.
        policy = self.policy.replace(serving=None)
        is_preset = policy.name in policies.names()
        return {**values, "policy": policy.name if is_preset else policy.to_dict()}

    def by_key(self) -> dict[str, Any]:
        """The config as a flat dict, by dotted keys such as `model.width`."""
        flat = {}
        for key, value in self.to_dict().items():
            if isinstance(getattr(self, key), Section):
                flat.update({f"{key}.{inner}": item for inner, item in value.items()})
            else:
                flat[key] = value
        return flat

    def variant(self, name: str) -> "Run":
        """A copy under the preset `name`, or with the changes that `variants` has for it."""
        if name not in (*self.variants, *policies.names()):
            raise UserError(unknown("policy", name, [*policies.names(), *self.variants]))
        return self.updated(self.variants.get(name, {"policy": name}))

    def updated(self, changes: Mapping[str, Any]) -> "Run":
        """A copy with `changes`, which may give only some keys of a section."""
        values = self.to_dict()
        for dotted, other in ALTERNATIVES.items():
            section, _, key = dotted.rpartition(".")
            given = changes.get(section) if section else changes
            if isinstance(given, Mapping) and key in given:
                (values[section] if section else values)[other.rpartition(".")[2]] = 0
        for key, value in {**implied_serving(changes), **changes}.items():
            partial = isinstance(getattr(self, key, None), Section) and isinstance(value, Mapping)
            values[key] = {**values[key], **value} if partial else value
        return Run.from_dict(values)


def implied_serving(changes: Mapping[str, Any]) -> dict[str, str]:
    """The key `serving`, if a new policy has a format. An older value of the key would win."""
    name = as_policy(changes["policy"]).serving if "policy" in changes else None
    return {"serving": name} if name else {}


def migrated(saved: Mapping[str, Any]) -> dict[str, Any]:
    """A saved run's values under today's keys. A key that it predates is set to how it ran."""
    data = {key: value for key, value in saved.get("data", {}).items() if key != "legacy"}
    values = {"init_dither": False, **saved, "data": data}
    name = saved.get("policy")
    if "wide_forward_steps" not in saved and name in _CHANGED_PRESETS:
        values["policy"] = as_first_released(policies.get(name)).to_dict()
    return values


def as_first_released(policy: policies.Policy) -> policies.Policy:
    """What a preset, or a policy that was made from one, would have been in earlier releases."""
    if (recipe := policy.fp8) is None:
        return policy
    scaling = _FIRST_SCALINGS.get(recipe.scaling, recipe.scaling)
    return policy.replace(fp8=dataclasses.replace(recipe, scaling=scaling, head=True))
