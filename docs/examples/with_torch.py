"""ramp-study explain docs/examples/with_torch.py:request"""

import torch

import ramp_study

layer = torch.nn.TransformerEncoderLayer(d_model=768, nhead=12, batch_first=True)
model = torch.nn.TransformerEncoder(layer, num_layers=6).eval().half().cuda()
tokens = torch.randn(16, 512, 768, dtype=torch.half, device="cuda")


@torch.inference_mode()
def request():
    model(tokens)


if __name__ == "__main__":
    print(ramp_study.explain(request, "200ms", repeats=3))
    print(ramp_study.measure(request))
