"""Small models to export."""

import torch
import transformers
from torch import nn

from tests.support.checkpoints import byte_tokenizer

SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
ENCODER_SIZES = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 64,
    "max_position_embeddings": 160,
}


def write_encoder(folder, auto_class=transformers.AutoModel, family="bert", **config):
    tokenizer = byte_tokenizer()
    settings = ENCODER_SIZES | {"vocab_size": len(tokenizer), "pad_token_id": 0, "initializer_range": 0.2}
    torch.manual_seed(0)
    model = auto_class.from_config(transformers.AutoConfig.for_model(family, **settings | config))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model.eval()


def seeded(make):
    torch.manual_seed(0)
    return make().eval()


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


class PackedLstm(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(50, 8)
        self.lstm = nn.LSTM(8, 8, batch_first=True, bidirectional=True)

    def forward(self, tokens, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(
            self.embedding(tokens), lengths.cpu(), batch_first=True, enforce_sorted=False
        )
        _, (last, _) = self.lstm(packed)
        return torch.cat([last[0], last[1]], dim=1)


PACKED_EXAMPLE = {"tokens": torch.arange(12).view(2, 6), "lengths": torch.tensor([6, 4])}


class Vision(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv2d(3, 8, 3, stride=2)
        self.head = nn.Linear(8, 4)

    def forward(self, image, gain):
        features = self.convolution(image.float() / 255).relu()
        scores = self.head(features.mean(dim=(2, 3))) * gain[:, None]
        return {"scores": scores, "features": features, "total": scores.sum(dim=1)}


VISION_OPTIONS = {
    "example_inputs": {
        "image": (torch.arange(2 * 3 * 12 * 12) * 37 % 256).to(torch.uint8).view(2, 3, 12, 12),
        "gain": torch.tensor([1.0, 2.0]),
    },
    "dynamic_axes": {"image": {0: "batch", 2: "height", 3: "width"}, "gain": {0: "batch"}},
}


class Branching(nn.Module):
    """No probe takes the first branch, so a comparison alone would pass a frozen trace."""

    def forward(self, x):
        if x.max() > 1000:
            return x * 0 - 1
        return x * 2


class Unscriptable(nn.Module):
    def forward(self, x):
        steps = {True: lambda: x * 0, False: lambda: x * 2}
        return steps[x.max().item() > 1000]()


class Centred(nn.Module):
    def forward(self, x):
        return x - x.mean(dim=0)
