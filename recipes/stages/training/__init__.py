"""The training loop that pretraining, SFT and multiple choice share. It runs in each rank."""
