"""A real Trainer, and then a real DeepSpeed engine, on a model of a few hundred parameters."""

import os

import deepspeed
import torch
from transformers import Trainer, TrainingArguments


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(16, 16)

    def forward(self, inputs, labels):
        return {"loss": (self.layer(inputs) - labels).square().mean()}


data = [{"inputs": (row := torch.randn(16)), "labels": row} for _ in range(48)]
arguments = TrainingArguments(
    "out",
    use_cpu=True,
    max_steps=24,
    logging_steps=3,
    eval_strategy="steps",
    eval_steps=12,
    save_steps=12,
    per_device_train_batch_size=2,
    per_device_eval_batch_size=2,
    learning_rate=0.01,
    report_to=[],
)
trainer = Trainer(model=Model(), args=arguments, train_dataset=data, eval_dataset=data)
trainer.evaluate()
trainer.train()
trainer.state.save_to_json("truth.json")
trainer.predict(data[:14])

print("ENGINE", flush=True)
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would compile for minutes
os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
deepspeed.init_distributed("gloo", init_method=f"file://{os.getcwd()}/store", rank=0, world_size=1)
model = Model()
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
config = {"train_batch_size": 1, "steps_per_print": 5, "log_level": "INFO"}
engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
for row in data[:17]:
    engine.backward(engine(**row)["loss"])
    engine.step()
