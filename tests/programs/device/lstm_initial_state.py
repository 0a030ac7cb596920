"""A helper builds the LSTM's first state on the CPU.

rule: device/mixed-operands
gpus: 1
"""

import sys

import torch
import torch.nn as nn
import torch.nn.functional as F
from torch.autograd import Variable

FIXED = "--fixed" in sys.argv


class CharRNN(nn.Module):
    def __init__(self, n_chars, n_hidden=16, n_layers=2):
        super().__init__()
        self.n_hidden, self.n_layers = n_hidden, n_layers
        self.emb = nn.Embedding(n_chars, 8)
        self.lstm = nn.LSTM(8, n_hidden, n_layers)
        self.fc = nn.Linear(n_hidden, n_chars)

    def init_hidden(self, bsz):
        state = Variable(torch.zeros(2, self.n_layers, bsz, self.n_hidden))  # cause
        if FIXED:
            state = state.cuda()
        return state[0], state[1]

    def forward(self, x, hidden):
        out, hidden = self.lstm(self.emb(x), hidden)
        return self.fc(out), hidden


torch.manual_seed(1)
net = CharRNN(20)
net.cuda()
opt = torch.optim.RMSprop(net.parameters(), lr=0.002)
text = torch.randint(20, (25, 4)).cuda()
h = net.init_hidden(4)
for i in range(0, 24, 6):
    h = tuple(each.detach() for each in h)
    net.zero_grad()
    out, h = net(text[i : i + 6], h)
    loss = F.cross_entropy(out.view(-1, 20), text[i + 1 : i + 7].reshape(-1))
    loss.backward()
    opt.step()
    print("loss: %.3f" % loss.item())
