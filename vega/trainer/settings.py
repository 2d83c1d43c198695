"""The keys of the `trainer`, `model` and `evaluator` sections of a step that trains a network."""

from dataclasses import dataclass, field
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from vega.config.binding import Count, Index, NonNegative, Positive, defaults_of
from vega.config.dialect import Treatment, vega_keys
from vega.config.node import Node
from vega.errors import SettingError
from vega.trainer.plan import CommonSettings

ExportFormat = Literal["mindir", "ckpt"]
_VEGAS_MIXUP_ALPHA = 0.1
_USUAL_AVERAGING_HORIZON = 0.1


@dataclass(frozen=True, kw_only=True)
class TrainerSettings(CommonSettings):
    """The keys of the `trainer` section. An engine refuses a key until its `EngineKeys` declare it."""

    optimizer: Node
    lr_scheduler: Node
    loss: Node
    metric: Node
    callbacks: Node
    distributed: Node
    mesh: Node
    distill: Node
    augment: Node
    all_configs: Node  # written by population-based training
    backend: Literal["pytorch", "p", "mindspore", "m"] = "pytorch"
    task: Literal["Classification", "Detection", "Segmentation", "SuperResolution"] = "Classification"
    grad_clip: Positive | None = None
    grad_accumulation: Count = 1
    layer_lr_ratio: Positive | None = None  # the first layer's learning rate over the last layer's
    relative_lr: bool = False  # each convolution's learning rate goes with the size of its initial weights
    lr_factor: Positive | None = None  # on every rate, so that a search can tune steps whose own rates differ
    decay_weights_only: bool = False
    average_weights: bool | Annotated[float, Field(gt=0, le=0.5)] = False
    calibrate: bool = False
    mixup: bool | NonNegative = False
    use_amp: bool | Literal["auto", "bf16", "fp16"] = False
    compile: bool | Literal["auto"] = False
    progressive_resizing: bool | Literal["auto"] = False
    cache_features: bool | Literal["auto"] = "auto"
    channels_last: bool = True
    syncbn: bool = False
    keep_norm_statistics: bool = False  # batch norms go on using those of the weights that the trial starts from
    deterministic: bool = False
    cudnn_benchmark: bool = True
    cuda_graphs: bool = False
    tf32: bool | None = None  # None leaves torch's choice: for convolutions, but not for matrix products
    refit: bool | Literal["all"] = False
    multi_task: bool = False  # Vega wants it in each task of a MultiTaskPipeStep; here it changes nothing
    with_train: bool = True
    with_valid: bool = True
    valid_interval: Index = 1
    max_train_steps: Count | None = None
    max_valid_steps: Count | None = None
    perfs_cmp_key: str | None = None
    perfs_cmp_mode: Literal["max", "min"] | None = None
    hps_file: str | None = None
    save_checkpoint: bool = True
    keep_checkpoint_max: Count = 1
    load_weights_file: bool = True
    model_statistics: bool = True
    calc_latency: bool = False

    vega_keys: ClassVar[dict[str, Treatment]] = vega_keys(
        no_effect="""
            opt_level apex_loss_scale apex_combine_grad keep_batchnorm_fp32 loss_scale load_checkpoint
            checkpoint_path calc_params_each_epoch train_report_steps valid_report_steps report_freq train_verbose
            valid_verbose lazy_built script params call_metrics_on_train get_train_metric_after_epoch report_on_valid
            report_on_epoch eval_per_epoch save_model_desc save_ext_model save_slave_model save_steps train_in_once
            use_dag_forward actions_list limits codec model_desc model_path optim valid_freq cuda
            save_weight warmup_epochs drop_path_prob struc_optim net_optim dataset prefetcher""",
        for_a_search="unrolled darts_template_file init_model_file",  # a later step often has them through `ref`
        unsupported="adaptive_muti_loss use_unsupervised_pretrain is_detection_trainer is_gan_trainer",
    )

    @property
    def checkpoints_kept(self) -> int:
        """How many checkpoint files a trial has at most."""
        return 1 if self.keep_checkpoint_max == 1 else 1 + min(self.keep_checkpoint_max, self.epochs)

    @property
    def validates(self) -> bool:
        """Whether the trial scores its validation split between epochs."""
        return self.with_valid and self.valid_interval > 0 and not self.refit

    @property
    def mixup_alpha(self) -> float:
        """The parameter of the beta distribution from which mixup draws its shares, or 0 without mixup."""
        return _VEGAS_MIXUP_ALPHA if self.mixup is True else self.mixup

    @property
    def averaging_horizon(self) -> float:
        """The mean age of the averaged weights as a fraction of the steps so far, or 0 without averaging."""
        return _USUAL_AVERAGING_HORIZON if self.average_weights is True else self.average_weights


@dataclass(frozen=True, kw_only=True)
class MindSporeSettings:
    """The further keys of the `trainer` section that the MindSpore engine reads."""

    execute_mode: Literal["graph", "pynative"] = "graph"
    amp_level: Literal["O0", "O1", "O2", "O3", "auto"] = "O0"
    dataset_sink_mode: bool = False
    export: list[ExportFormat] | ExportFormat = field(default_factory=list)
    train_report_steps: Count = 10

    @property
    def formats(self) -> list[ExportFormat]:
        """The formats in `export`, always as a list."""
        return [self.export] if isinstance(self.export, str) else self.export


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    """The keys of the `model` section: the network, and the weights that it starts from."""

    model_desc: Node
    model_desc_file: str | None = None
    models_folder: str | None = None
    pretrained_model_file: str | None = None
    pretrained: bool | str | None = None
    head: str | list[str] = field(default_factory=list)
    freeze: bool | str | list[str] = False

    def __post_init__(self) -> None:
        if self.pretrained and self.pretrained_model_file:
            raise SettingError("pretrained", "and pretrained_model_file both name weights; keep one")

    @property
    def head_prefixes(self) -> list[str]:
        """The layers in `head`, always as a list."""
        return [self.head] if isinstance(self.head, str) else self.head

    @property
    def frozen_prefixes(self) -> list[str] | None:
        """The layers in `freeze` as a list, or None if that is true, which stands for all but the head."""
        if isinstance(self.freeze, bool):
            return None if self.freeze else []
        return [self.freeze] if isinstance(self.freeze, str) else self.freeze


@dataclass(frozen=True, kw_only=True)
class EvaluatorSettings:
    """The keys of the `evaluator` section."""

    type: Literal["Evaluator"] = "Evaluator"
    host_evaluator: Node
    device_evaluator: Node


def shown_defaults() -> dict[str, object]:
    """Return the defaults that plug-ins see in `trainer.config` for the keys that the pipeline file leaves out."""
    parts: dict[str, object] = {name: {"params": {}} for name in ("optimizer", "lr_scheduler", "loss", "metric")}
    return {"callbacks": None, "distributed": False, **parts, **defaults_of(TrainerSettings)}
