"""Fine-tunes distilgpt2 with LoRA on padded text, saves the adapter, and generates. It needs transformers and peft.

python examples/finetune.py adapter
python examples/finetune.py adapter --shard 2
"""

import argparse

import torch
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

import shoal

NAME = "distilbert/distilgpt2"
NO_DROPOUT = {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}
TEXTS = [
    "A shoal is a group of fish.",
    "Herring swim together, and turn as one when a seal comes near.",
    "No fish leads.",
    "Each fish watches its nearest neighbours.",
    "Sardines gather at dusk.",
]


def main(strategy, directory, epochs=3, bfloat16=True):
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(NAME, pad_token="<|endoftext|>")

    def collate(texts):
        batch = tokenizer(texts, padding=True, return_tensors="pt")
        batch["labels"] = batch.input_ids.where(batch.attention_mask == 1, -100)
        return batch

    with strategy.scope():
        model = AutoModelForCausalLM.from_pretrained(NAME, **NO_DROPOUT)
        model.gradient_checkpointing_enable()
        model = strategy.shard(get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True)))
        optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=3e-3)

    def train_step(batch):
        optimizer.zero_grad()
        with torch.autocast(strategy.device.type, torch.bfloat16, enabled=bfloat16):
            loss = model(**batch, use_cache=False).loss  # The mean over all replicas' tokens.
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss

    model.train()
    batches, losses = strategy.distribute_dataset(DataLoader(TEXTS, 3, shuffle=True, collate_fn=collate)), []
    for epoch in range(epochs):
        losses += [strategy.reduce("mean", strategy.run(train_step, args=(batch,))) for batch in batches]
        print(f"epoch {epoch}: loss {losses[-1]:.3f}")

    weights = strategy.state_dict(model)
    if strategy.is_chief:
        model.save_pretrained(directory, state_dict=weights)

    def complete(prompts):
        ids = model.generate(**prompts, max_new_tokens=4, do_sample=False, pad_token_id=tokenizer.pad_token_id)
        return tokenizer.batch_decode(ids, skip_special_tokens=True)

    model.eval()
    prompts = tokenizer(["A shoal is", "Each fish", "No"], padding=True, padding_side="left", return_tensors="pt")
    (batch,) = strategy.distribute_dataset([prompts])
    texts = strategy.gather(strategy.run(complete, args=(batch,)))
    print(texts)
    return losses, texts


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("directory", help="Where the adapter goes.")
    parser.add_argument("--shard", type=int, help="Split the model over this many processes, rather than mirror it.")
    options = parser.parse_args()
    if options.shard:
        main(shoal.MeshStrategy(mesh={"shard": options.shard}, device="cpu"), options.directory)
    else:
        main(shoal.MirroredStrategy(["cpu:0", "cpu:1"]), options.directory)
