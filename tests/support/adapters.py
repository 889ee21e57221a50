"""Adapters that peft makes and saves, with random numbers in place of training."""


def save_adapter(base, folder, *, rows=None, save=None, **settings):
    """Returns the peft model."""
    import peft
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    torch.manual_seed(0)
    if rows:
        model.resize_token_embeddings(rows, mean_resizing=False)
    settings = {
        "r": 4,
        "lora_alpha": 12,
        "target_modules": "all-linear",
        "task_type": "CAUSAL_LM",
        **settings,
    }
    model = peft.get_peft_model(model, peft.LoraConfig(**settings))
    with torch.no_grad():
        for name, weights in model.named_parameters():
            if weights.requires_grad:
                weights.copy_(0.05 * torch.randn_like(weights) + weights * (".lora_embedding" not in name))
    model.save_pretrained(folder, **save or {})
    return model.eval()
