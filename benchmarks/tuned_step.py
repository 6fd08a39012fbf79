"""The second yardstick: plain_step.py with the switches that a careful PyTorch user would set.

bfloat16 autocast, TF32, fused attention, fused AdamW, a foreach EMA, one backward pass, no device
synchronisation and, with --compile, torch.compile on each block. For GPUs, and CPUs with bfloat16.

    python tuned_step.py --size b5 --crop 512 --compile

The last line printed is JSON: median seconds per step and peak memory.
"""

import json

import torch
import torch.nn.functional as F
from plain_step import (
    CLASSES,
    THING_CLASSES,
    PlainTrainer,
    create_parser,
    measure_steps,
    weighted_loss,
)
from torch import Tensor


class TunedTrainer(PlainTrainer):
    def __init__(self, size: str, device: str, compile_blocks: bool) -> None:
        super().__init__(size, device)
        self.device_type = torch.device(device).type
        self.thing_ids = torch.tensor(THING_CLASSES, device=device)
        self.optimizer = torch.optim.AdamW(self.student.parameters(), 6e-5, fused=True)
        self.ema_parameters = list(self.teacher.parameters()), list(self.student.parameters())
        for network in (self.student, self.teacher, self.imagenet):
            network.encoder.set_attn_implementation("sdpa")
            blocks = [m for m in network.modules() if type(m).__name__ == "SegformerLayer"]
            if compile_blocks:
                for block in blocks:
                    block.drop_path.drop_prob = 0.05  # Equal rates let blocks share one graph.
                for module in (*blocks, *network.branches, network.classify):
                    module.compile(dynamic=False)

    def step(self, source: Tensor, labels: Tensor, target: Tensor) -> None:
        self.optimizer.zero_grad()
        with torch.no_grad():
            torch._foreach_lerp_(*self.ema_parameters, 0.001)
        with torch.autocast(self.device_type, torch.bfloat16):
            logits, deepest = self.student(source)
            things = torch.isin(labels[:, ::32, ::32], self.thing_ids)
            distance = (deepest - self.imagenet.stages(source)[-1]).norm(dim=1)
            loss = weighted_loss(logits, labels, 1.0)
            loss = loss + 0.005 * (distance * things).sum() / things.sum().clamp_min(1)

            confidence, pseudo = self.teacher(target)[0].softmax(1).max(1)
            quality = (confidence >= 0.968).float().mean()
            pasted = (torch.rand(CLASSES, device=labels.device) < 0.5)[labels]
            grid = [side // 32 for side in target.shape[2:]]
            patches = torch.rand(len(target), 1, *grid, device=target.device) > 0.7
            visible = F.interpolate(patches.float(), target.shape[2:])
            views = torch.cat([torch.where(pasted[:, None], source, target), target * visible])
            mixed_logits, masked_logits = self.student(views)[0].chunk(2)
            mixed_labels = torch.where(pasted, labels, pseudo)
            loss = loss + weighted_loss(
                mixed_logits, mixed_labels, torch.where(pasted, 1.0, quality)
            )
            loss = loss + weighted_loss(masked_logits, pseudo, quality)
        loss.backward()
        self.optimizer.step()


def main() -> None:
    parser = create_parser(__doc__, default_steps=10)
    parser.add_argument("--compile", action="store_true")
    args = parser.parse_args()
    torch.set_float32_matmul_precision("high")
    torch._dynamo.config.recompile_limit = 64
    torch.manual_seed(0)
    trainer = TunedTrainer(args.size, args.device, args.compile)
    print(json.dumps(measure_steps(trainer, args, warm_up_steps=2)))


if __name__ == "__main__":
    main()
