"""The dispatcher as torch sees it. torch.compile traces this folder, and skips the rest."""
