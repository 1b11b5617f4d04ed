"""Recognises torchvision's and timm's transforms, and translates them into recipes."""
