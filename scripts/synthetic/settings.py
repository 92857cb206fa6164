"""The settings of a generated training run."""

from dataclasses import dataclass

SEQUENCE, BATCH, HEAD_SIZE = 6, 2, 4

# Each fault kind, with the submodule of the layer where it is injected.
FAULTS = {
    "nan": "mlp.linear_fc1",  # one element of one rank's matmul output
    "bit_flip": "mlp.linear_fc1",  # one element of one rank's matmul output
    "replica_drift": "pre_mlp_layernorm",  # one rank's copy of the weight
    "no_allreduce": "mlp.linear_fc2",  # the rank's whole tensor-parallel group
    "norm_eps": "input_layernorm",  # the rank's whole tensor-parallel group
}


@dataclass(frozen=True)
class Fault:
    kind: str
    layer: int
    rank: int


@dataclass(frozen=True)
class Settings:
    """Runs that share seed, layers, heads and micro-batches train the same model on the same data."""

    tp: int = 1
    pp: int = 1
    dp: int = 1
    layers: int = 4
    heads: int = 8
    micro_batches: int = 2  # of all replicas together
    steps: int = 1
    seed: int = 0
    fault: Fault | None = None

    def __post_init__(self) -> None:
        if min(self.tp, self.pp, self.dp, self.layers, self.heads, self.micro_batches, self.steps) < 1:
            raise ValueError("every size must be positive")
        if self.heads % self.tp or self.micro_batches % self.dp or self.layers < self.pp:
            raise ValueError("tp must divide the heads, dp must divide the micro-batches, and each stage needs a layer")
        if self.fault:
            stage = self.fault.rank // (self.tp * self.dp)
            if self.fault.kind not in FAULTS:
                raise ValueError(f"the fault kind must be one of {', '.join(FAULTS)}")
            if not 0 <= stage < self.pp or self.fault.layer not in self.get_stage_layers(stage):
                raise ValueError(f"rank {self.fault.rank} does not have layer {self.fault.layer}")

    @property
    def hidden(self) -> int:
        return self.heads * HEAD_SIZE

    @property
    def vocabulary(self) -> int:
        return 3 * self.hidden + 2 * self.heads

    def get_stage_layers(self, stage: int) -> range:
        return range(stage * self.layers // self.pp, (stage + 1) * self.layers // self.pp)

    def get_tp_ranks(self, stage: int, replica: int) -> range:
        """Returns the ranks of a tensor-parallel group, in Megatron's default order."""
        first = (stage * self.dp + replica) * self.tp
        return range(first, first + self.tp)
