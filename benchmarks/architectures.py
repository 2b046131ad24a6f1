"""Export a published architecture with random weights. It needs torch, torchvision and transformers.

Usage: architectures.py NAME SIZE OUT.onnx
"""

import sys

import torch
import torchvision
import transformers


def network(name):
    if name != "segformer":
        return torchvision.models.get_model(name)
    return transformers.SegformerForSemanticSegmentation(transformers.SegformerConfig(num_labels=150))


name, size, path = sys.argv[1:]
torch.manual_seed(0)
model, images = network(name), torch.randn(2, 3, int(size), int(size))
with torch.no_grad():
    for values in model.parameters():  # zeros and tiny scales would be folded away
        values += 0.02 * torch.randn_like(values)
    for _ in range(30):  # so that the norms' statistics settle
        model.train()(images)
torch.onnx.export(model.eval(), (images[:1],), path, input_names=["x"], dynamo=False, opset_version=20)
