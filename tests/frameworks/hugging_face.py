"""Accelerate's own loop, then the Trainer, both under `accelerate launch`."""

import torch
import transformers
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch.utils.data import DataLoader

set_seed(0)
config = transformers.LlamaConfig(
    vocab_size=20, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2
)
data = [{"input_ids": row, "labels": row} for row in torch.randint(20, (18, 6))]


def accelerate_loop():
    accelerator = Accelerator(gradient_accumulation_steps=2)
    assert (accelerator.device.type, accelerator.num_processes) == ("cuda", 2)
    model = transformers.LlamaForCausalLM(config)
    optimizer = torch.optim.AdamW(model.parameters())
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(data, batch_size=2, shuffle=True))
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch).loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    accelerator.save_state("state")
    accelerator.wait_for_everyone()
    accelerator.load_state("state")
    model.eval()
    with torch.no_grad():
        assert sum(len(accelerator.gather_for_metrics(model(**batch).logits)) for batch in loader) == len(data)
    if accelerator.is_main_process:
        prompt = data[0]["input_ids"][None].to(accelerator.device)
        assert accelerator.unwrap_model(model).generate(prompt, max_new_tokens=2, do_sample=True).is_cuda


def trainer():
    arguments = transformers.TrainingArguments(
        "out",
        per_device_train_batch_size=2,
        num_train_epochs=1,
        bf16=True,
        gradient_checkpointing=True,
        save_steps=2,
        skip_memory_metrics=False,
        report_to=[],
    )
    trainer = transformers.Trainer(transformers.LlamaForCausalLM(config), arguments, train_dataset=data)
    assert trainer.train().metrics["train_mem_gpu_alloc_delta"] > 0
    trainer.train(resume_from_checkpoint="out/checkpoint-2")
    assert arguments.world_size == 2 and trainer.evaluate(data)["eval_loss"] > 0


for part in accelerate_loop, trainer:
    part()
    print(f"<{part.__name__} ran>")
