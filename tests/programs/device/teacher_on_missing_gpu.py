"""GPUs are counted from one, so the teacher is sent to a third GPU that does not exist.

rule: device/invalid-ordinal
gpus: 2
"""

import sys

import torch
import torch.nn as nn
import torch.nn.functional as F

FIXED = "--fixed" in sys.argv

torch.manual_seed(0)
last = torch.cuda.device_count() - (1 if FIXED else 0)
teacher_device = torch.device(f"cuda:{last}")  # cause
student = nn.Linear(6, 3).cuda()
teacher = nn.Sequential(nn.Linear(6, 12), nn.ReLU(), nn.Linear(12, 3)).eval()
teacher.to(teacher_device)  # cause

opt = torch.optim.SGD(student.parameters(), lr=0.1)
for x in torch.randn(3, 8, 6):
    with torch.no_grad():
        soft = teacher(x.to(teacher_device)).softmax(1).cuda(0)
    loss = F.kl_div(student(x.cuda()).log_softmax(1), soft, reduction="batchmean")
    opt.zero_grad()
    loss.backward()
    opt.step()
print(loss.item())
