import torch
import torch.nn.functional as F

torch.manual_seed(0)
x = torch.rand(4, 256) * 4 - 2
y = F.layer_norm(x, (256,))
print(y.T[:8].softmax(-1))
print(torch.tensor([1.0, 465.0]).to(torch.float8_e4m3fn))
