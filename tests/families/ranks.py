"""Train as usual on a rank, and write down what its encoders held, decoded and kept."""

import json

from megatron_ext.engine import batches, engine
from megatron_ext.models.towers.block import TowerBlock
from megatron_ext.training import runner


def train(job, generation, output, done, rank):
    seen = {"decoded": set(), "recorded": set(), "ran": set(), "block parameters": 0}
    decode, build = batches.tower_input, engine.Engine.__init__

    def watched_decode(item, tower):
        seen["decoded"].add(tower)
        return decode(item, tower)

    def watch_block(block, _, rows):
        seen["ran"].add(block.spec.name)
        if rows.grad_fn is not None:  # autograd has recorded the block, and so keeps its activations
            seen["recorded"].add(block.spec.name)

    def watched_build(self, *arguments):
        build(self, *arguments)
        for block in (m for stage in self.model.stages for m in stage.modules() if isinstance(m, TowerBlock)):
            seen["block parameters"] += sum(parameter.numel() for parameter in block.parameters())
            block.register_forward_hook(watch_block)

    batches.tower_input, engine.Engine.__init__ = watched_decode, watched_build
    runner.train_rank(job, generation, output, done, rank)
    (output.folder / f"rank{rank.number}.json").write_text(json.dumps(seen, default=sorted))
