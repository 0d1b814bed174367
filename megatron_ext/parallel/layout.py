"""How a job is spread over ranks."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Layout:
    """Ranks are numbered as megatron-core numbers them: TP fastest, then DP, then PP."""

    tp: int = 1
    pp: int = 1
    dp: int = 1
    virtual_stages: int = 1  # pieces of the model on each pipeline rank
    sequence_parallel: bool = False

    @property
    def ranks(self) -> int:
        return self.tp * self.pp * self.dp

    @property
    def stages(self) -> int:
        return self.pp * self.virtual_stages

    def place(self, rank: int) -> str:
        return f"tp {rank % self.tp}, pp {rank // (self.tp * self.dp)}, dp {rank // self.tp % self.dp}"

    def __str__(self) -> str:
        virtual = f", {self.virtual_stages} virtual stages" if self.virtual_stages > 1 else ""
        sequence = ", sequence parallel" if self.sequence_parallel else ""
        return f"TP{self.tp} x PP{self.pp} x DP{self.dp}{virtual}{sequence}"
